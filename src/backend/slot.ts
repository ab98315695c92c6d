export const SLOT_COUNT = 16384;

const OPEN_BRACE = 0x7b;
const CLOSE_BRACE = 0x7d;

/** At `256 * n + byte`, the CRC of that byte and then n zeros. Four steps at once do not wait for each other. */
const CRC_TABLE = Uint16Array.from({ length: 4 * 256 }, (_, index) => {
  let crc = (index & 0xff) << 8;
  for (let bit = 8 + 8 * (index >> 8); bit > 0; bit--) crc = (crc & 0x8000 ? (crc << 1) ^ 0x1021 : crc << 1) & 0xffff;
  return crc;
});

/** CRC-16/XMODEM. It starts from zero, so a prefix whose CRC is zero does not change what follows it. */
export function crc16(bytes: Uint8Array, start = 0, end = bytes.length): number {
  let crc = 0;
  for (let at = start; at < end; at++) crc = ((crc << 8) & 0xffff) ^ CRC_TABLE[(crc >> 8) ^ bytes[at]];
  return crc;
}

export function slotOfBytes(bytes: Uint8Array, start: number, end: number): number {
  let crc = 0;
  let at = start;
  for (; at + 4 <= end; at += 4) {
    const a = bytes[at];
    const b = bytes[at + 1];
    const c = bytes[at + 2];
    const d = bytes[at + 3];
    if (a === OPEN_BRACE || b === OPEN_BRACE || c === OPEN_BRACE || d === OPEN_BRACE) break;
    crc = CRC_TABLE[768 + ((crc >> 8) ^ a)] ^ CRC_TABLE[512 + ((crc & 0xff) ^ b)] ^ CRC_TABLE[256 + c] ^ CRC_TABLE[d];
  }
  for (; at < end; at++) {
    const byte = bytes[at];
    if (byte === OPEN_BRACE) return slotOfBraced(bytes, start, at, end);
    crc = ((crc << 8) & 0xffff) ^ CRC_TABLE[(crc >> 8) ^ byte];
  }
  return crc & (SLOT_COUNT - 1);
}

/** Only the first `{` can open a tag: when it is empty or never closed, the whole name is hashed. */
function slotOfBraced(bytes: Uint8Array, start: number, open: number, end: number): number {
  let close = open + 1;
  while (close < end && bytes[close] !== CLOSE_BRACE) close++;
  const tagged = close < end && close > open + 1;
  return (tagged ? crc16(bytes, open + 1, close) : crc16(bytes, start, end)) & (SLOT_COUNT - 1);
}

/** `name` holds one byte per character (latin1), as every key name in the proxy does. */
export function slotOf(name: string): number {
  return slotOfBytes(Buffer.from(name, "latin1"), 0, name.length);
}

const tags: (string | undefined)[] = new Array(SLOT_COUNT);
let tagsTried = 0;

/** The first base-36 numeral that hashes to `slot`. Part of the stored format. */
export function tagForSlot(slot: number): string {
  for (;;) {
    const known = tags[slot];
    if (known !== undefined) return known;
    const tag = (tagsTried++).toString(36);
    tags[slotOf(tag)] ??= tag;
  }
}
