// Redis's glob patterns, with its treatment of malformed ones. Patterns and names are latin1 strings.

const STAR = null;
type Step = typeof STAR | ((code: number) => boolean);

/** Redis compares the ends of a range as signed bytes. */
function signed(code: number): number {
  return (code << 24) >> 24;
}

/** Reads the class that starts after `[`. One that is never closed runs to the end of the pattern. */
function readClass(pattern: string, start: number): { step: Step; next: number } {
  const negated = pattern[start] === "^";
  const members = new Uint8Array(256);
  let at = negated ? start + 1 : start;
  for (; at < pattern.length && pattern[at] !== "]"; at++) {
    if (pattern[at] === "\\" && at + 1 < pattern.length) {
      members[pattern.charCodeAt(++at)] = 1;
    } else if (pattern[at + 1] === "-" && at + 2 < pattern.length) {
      const [one, other] = [signed(pattern.charCodeAt(at)), signed(pattern.charCodeAt(at + 2))];
      for (let code = Math.min(one, other); code <= Math.max(one, other); code++) members[code & 0xff] = 1;
      at += 2;
    } else {
      members[pattern.charCodeAt(at)] = 1;
    }
  }
  return { step: (code) => (members[code] === 1) !== negated, next: at + 1 };
}

const ANY: Step = () => true;
const LITERALS: Step[] = Array.from({ length: 256 }, (_, literal) => (code) => code === literal);

function readSteps(pattern: string): Step[] {
  const steps: Step[] = [];
  for (let at = 0; at < pattern.length; ) {
    const character = pattern[at++];
    if (character === "[") {
      const { step, next } = readClass(pattern, at);
      steps.push(step);
      at = next;
    } else if (character === "*") {
      if (steps.at(-1) !== STAR) steps.push(STAR);
    } else if (character === "?") {
      steps.push(ANY);
    } else {
      steps.push(LITERALS[pattern.charCodeAt(character === "\\" && at < pattern.length ? at++ : at - 1)]);
    }
  }
  return steps;
}

/**
 * A match takes at most the name's length times the pattern's. As in Redis, only the empty pattern matches the empty
 * name: KEYS and SCAN make an exception for a lone `*` themselves.
 */
export function compileGlob(pattern: string): (name: string) => boolean {
  const steps = readSteps(pattern);
  return (name) => {
    if (name === "") return pattern === "";
    let next = 0;
    let afterStar = -1;
    let starEnd = 0;
    for (let at = 0; at < name.length; ) {
      const step = steps.at(next);
      if (step === STAR) {
        afterStar = ++next;
        starEnd = at;
        if (next === steps.length) return true;
      } else if (step?.(name.charCodeAt(at))) {
        next++;
        at++;
      } else if (afterStar >= 0) {
        next = afterStar;
        at = ++starEnd;
      } else {
        return false;
      }
    }
    return next === steps.length || (next === steps.length - 1 && steps[next] === STAR);
  };
}

/** A pattern that matches this text and nothing else. */
export function escapeGlob(text: string): string {
  return text.replace(/[*?[\]\\]/g, "\\$&");
}

/** What every name that matches the pattern starts with. */
export function literalHead(pattern: string): string {
  const end = pattern.search(/[*?[\\]/);
  return end < 0 ? pattern : pattern.slice(0, end);
}
