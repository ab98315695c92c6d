const ESCAPES: Record<string, string> = { n: "\n", r: "\r", t: "\t", b: "\b", a: "\x07" };
const SPACE = /[ \t\n\v\f\r]/;
/** Redis skips all six kinds of space between words, but only these end a bare word. */
const WORD_END = /[ \t\n\r]/;

/** Splits an inline command as Redis does. Returns null for unbalanced quotes. */
export function splitInline(line: string): string[] | null {
  const args: string[] = [];
  let at = 0;
  for (;;) {
    while (SPACE.test(line.charAt(at))) at++;
    if (at >= line.length) return args;
    let word = "";
    while (at < line.length && !WORD_END.test(line[at]) && line[at] !== '"' && line[at] !== "'") word += line[at++];
    if (line[at] === '"' || line[at] === "'") {
      const quoted = readQuoted(line, at);
      if (quoted === null || (quoted.end < line.length && !SPACE.test(line[quoted.end]))) return null;
      word += quoted.text;
      at = quoted.end;
    }
    args.push(word);
  }
}

function readQuoted(line: string, open: number): { text: string; end: number } | null {
  const quote = line[open];
  let text = "";
  for (let at = open + 1; at < line.length; at++) {
    const char = line[at];
    if (char === quote) return { text, end: at + 1 };
    if (char !== "\\" || at + 1 === line.length || (quote === "'" && line[at + 1] !== "'")) {
      text += char;
    } else if (/^x[0-9a-fA-F]{2}$/.test(line.slice(at + 1, at + 4))) {
      text += String.fromCharCode(Number.parseInt(line.slice(at + 2, at + 4), 16));
      at += 3;
    } else {
      at++;
      text += ESCAPES[line[at]] ?? line[at];
    }
  }
  return null;
}
