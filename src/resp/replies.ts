// Replies that the proxy makes itself. Strings are latin1: one character per byte.
import { copyBytes, copyText } from "./copy-bytes.ts";
import type { Sink } from "./outbox.ts";
import { type Protocol, Reply } from "./reply.ts";

/** A string or Buffer stands for a bulk string, and a number for an integer. */
export type Member = Reply | string | Buffer | number;

export function encoded(text: string): Reply {
  const bytes = Buffer.allocUnsafeSlow(text.length);
  copyText(text, bytes, 0);
  return Reply.of(bytes);
}

export const OK = encoded("+OK\r\n");
export const QUEUED = encoded("+QUEUED\r\n");
/** For a command that writes nothing in its turn. */
export const NO_REPLY = encoded("");

const CRLF = encoded("\r\n");
const NULL = encoded("_\r\n");
const NULL_BULK = encoded("$-1\r\n");
const NULL_ARRAY = encoded("*-1\r\n");

/** A line break in quoted text would end the reply early, and the rest would pass for another one. */
function oneLine(text: string): string {
  return text.replace(/[\r\n]/g, " ");
}

export function simple(text: string): Reply {
  return encoded(`+${oneLine(text)}\r\n`);
}

/** `text` starts with the error's code, such as ERR. */
export function error(text: string): Reply {
  return encoded(`-${oneLine(text)}\r\n`);
}

const SMALL_INTEGERS = Array.from({ length: 257 }, (_, value) => Buffer.from(`:${value}\r\n`));

export function integer(value: number | bigint): Reply {
  const known = typeof value === "number" ? SMALL_INTEGERS[value] : undefined;
  return known === undefined ? encoded(`:${value}\r\n`) : Reply.of(known);
}

export function bulk(value: string | Buffer): Reply {
  if (typeof value === "string") return encoded(`$${value.length}\r\n${value}\r\n`);
  return Reply.joined(encoded(`$${value.length}\r\n`), [Reply.of(value), CRLF]);
}

export function verbatim(protocol: Protocol, text: string): Reply {
  return protocol === 3 ? encoded(`=${text.length + 4}\r\ntxt:${text}\r\n`) : bulk(text);
}

export function nil(protocol: Protocol): Reply {
  return protocol === 3 ? NULL : NULL_BULK;
}

export function nilArray(protocol: Protocol): Reply {
  return protocol === 3 ? NULL : NULL_ARRAY;
}

function toReply(member: Member): Reply {
  if (member instanceof Reply) return member;
  return typeof member === "number" ? integer(member) : bulk(member);
}

/** It is copied sooner than it gets a buffer of its own. */
function isShortText(member: Member): member is string {
  return typeof member === "string" && member.length <= 256;
}

/** `type` is a RESP marker; a map's members are key, value, key, value. */
export function aggregate(type: string, members: Member[]): Reply {
  const count = type === "%" ? members.length / 2 : members.length;
  const header = `${type}${count}\r\n`;
  if (!members.every(isShortText)) return Reply.joined(encoded(header), members.map(toReply));
  return encoded(members.reduce((text, member) => `${text}$${member.length}\r\n${member}\r\n`, header));
}

export function array(members: Member[]): Reply {
  return aggregate("*", members);
}

export function map(protocol: Protocol, pairs: [Member, Member][]): Reply {
  return aggregate(protocol === 3 ? "%" : "*", pairs.flat());
}

export function set(protocol: Protocol, members: Member[]): Reply {
  return aggregate(protocol === 3 ? "~" : "*", members);
}

export function push(protocol: Protocol, members: Member[]): Reply {
  return aggregate(protocol === 3 ? ">" : "*", members);
}

/** Several replies to one command, as SUBSCRIBE gives. */
export function sequence(replies: Reply[]): Reply {
  return replies.length === 0 ? NO_REPLY : Reply.joined(replies[0], replies.slice(1));
}

/** Keeps a copy of all that is appended. */
export class Collector implements Sink {
  bytes: Buffer;
  size = 0;

  constructor(expectedSize: number) {
    this.bytes = Buffer.allocUnsafe(expectedSize);
  }

  append(bytes: Buffer, start: number, end: number): void {
    const needed = this.size + end - start;
    if (needed > this.bytes.length) this.bytes = Buffer.concat([this.bytes], 2 * needed);
    this.size = copyBytes(bytes, start, end, this.bytes, this.size);
  }
}

/** Lets a command of several steps stop at an error reply, which then becomes its answer. */
export class ErrorReply extends Error {
  constructor(readonly reply: Reply) {
    super(reply.text);
  }
}

export function orThrow(reply: Reply): Reply {
  if (reply.isError) throw new ErrorReply(reply);
  return reply;
}
