import type { Reply } from "../resp/reply.ts";

const DOLLAR = 0x24;
const ONE = 0x31;
const NO_KEY = /^(|0|-1|-2|none)$/;

/**
 * Whether a read could give this reply only if its key exists. A replica knows nothing of a migration, and answers for
 * a key that has just left as if it had never been, where its primary would redirect.
 */
export function provesKey(reply: Reply): boolean {
  const { bytes, start, end } = reply;
  // A string longer than one byte, without decoding it. A scan's last cursor is "0".
  if (bytes[start] === DOLLAR && bytes[start + 1] >= ONE && (end - start > 7 || reply.rest !== null)) return true;
  if (reply.isAggregate) return reply.elements().some(provesKey);
  return !reply.isNull && !NO_KEY.test(reply.text);
}
