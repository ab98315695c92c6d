// Keyspace notifications, between the form in which a node sends them and the form that a client knows.
import type { Mapping } from "../../keyspace/mapping.ts";
import { PUBLISHED } from "../../keyspace/stored-names.ts";
import { bulk } from "../../resp/replies.ts";
import type { Reply } from "../../resp/reply.ts";
import type { Message } from "./source.ts";

export type Space = "keyspace" | "keyevent";

const HEAD = /^__(keyspace|keyevent)@(0|[1-9]\d{0,8})__:/;

export function headOf(space: Space, database: number): string {
  return `__${space}@${database}__:`;
}

/** `rest` is a key in the keyspace form, and an event in the other. */
export function splitChannel(channel: string): { space: Space; database: number; rest: string } | null {
  const match = HEAD.exec(channel);
  return match && { space: match[1] as Space, database: Number(match[2]), rest: channel.slice(match[0].length) };
}

/** Whether nodes send notifications on this channel. */
export function carriesNotifications({ layout }: Mapping, channel: string): boolean {
  const split = splitChannel(channel);
  return split !== null && split.database < (layout.native ? layout.databases : 1);
}

function isMarked(payload: Reply): boolean {
  return payload.payload.toString("latin1", 0, PUBLISHED.length) === PUBLISHED;
}

export function isNotification(mapping: Mapping, { kind, channel, payload }: Message): boolean {
  return kind !== "sharded" && carriesNotifications(mapping, channel) && !isMarked(payload);
}

/** The message as a standalone would have sent it, or null for a key that no client can reach. */
export function inUserForm(mapping: Mapping, message: Message): Message | null {
  const { kind, channel, payload } = message;
  const split = kind === "sharded" ? null : splitChannel(channel);
  if (split === null) return message;
  if (isMarked(payload)) return { ...message, payload: bulk(payload.payload.subarray(PUBLISHED.length)) };
  if (!carriesNotifications(mapping, channel)) return message;
  const { space, database, rest } = split;
  const visible = mapping.visible(database, space === "keyspace" ? rest : payload.text);
  if (visible === null) return null;
  const head = headOf(space, visible.database);
  if (space === "keyspace") return { ...message, channel: head + visible.key };
  return { ...message, channel: head + rest, payload: bulk(visible.key) };
}
