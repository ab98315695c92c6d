// The Lua that stands between a user's script and its node. It is a function body that gives the stand-ins for the
// globals, and `run`. It uses no global until `run` is called, since a function library is loaded without them.
import { PUBLISHED } from "./published-mark.ts";
import { MARKER } from "./stored-names.ts";

/** How a run treats the first key that it meets. */
export const Routing = {
  /** The slot is settled. */
  fixed: "f",
  /** A first key in another slot ends the run, before any effect, with a signal that names that slot. */
  tentative: "t",
  /** The same, but a PUBLISH settles the slot. */
  inBlock: "b",
  /** Nothing has an effect. It returns the first key's slot, or else the first channel that it would publish to. */
  lookAhead: "l",
} as const;
export type Routing = (typeof Routing)[keyof typeof Routing];

/** Starts the error with which a run asks for another slot, or with `?` for a look ahead. */
export const ROUTE_SIGNAL = "SLOTLESSROUTE ";
/** Goes before an error that a script returns, if it could pass for the node's. */
export const OWN_ERROR = "SLOTLESSRETURNED ";
export const CROSS_SLOT_ERROR =
  /^CROSSSLOT The script uses key '(.*?)' outside the slot of '(.*?)'\. Pin them or give them one hash tag/s;

/** What the wrapper does with a command. Any other code lists key ranges: `first last step countAt;`. */
export const Handling = {
  firstKey: "",
  everyKey: "2 -1 1 0;",
  asItIs: "-",
  container: "|",
  publish: "p",
  select: "d",
  keys: "k",
  copy: "c",
  streams: "s",
  sort: "o3",
  radius: "o7",
  radiusByMember: "o6",
  /** Follows the ranges of a command whose reply starts with a key. */
  keyInReply: "<",
} as const;

const NAMES = `
local pins, rest, escape, database, selected, slot, routing, signal, channel, firstKey, homePrefix, stored, slots, direct

local function userName(name)
  local _, last = name:find("^${MARKER}d%d+:%w%w%w%w")
  if not last then _, last = name:find("^${MARKER}p%d+{%w+}") end
  return last and name:sub(last + 1) or name
end

local function slotOf(name)
  local open = name:find("{", 1, true)
  local close = open and name:find("}", open, true)
  if close and close > open + 1 then name = name:sub(open + 1, close - 1) end
  if not slots[name] then
    local crc, byte, xor, floor = 0, string.byte, bit.bxor, bit.rshift
    for at = 1, #name do
      local x = xor(floor(crc, 8), byte(name, at))
      x = xor(x, floor(x, 4))
      crc = xor(crc * 256, x * 4096, x * 32, x) % 65536
    end
    slots[name] = crc % 16384
  end
  return slots[name]
end

local function stop(destination)
  signal = signal or destination
  error({err = "${ROUTE_SIGNAL}" .. signal, ignore_error_stats_update = true})
end

local function refusal(what, why)
  return {err = "ERR " .. what .. " is not available in a script on a cluster: " .. why}
end

local function prefixOf(key)
  for at = 1, #pins, 2 do
    if key:sub(1, #pins[at]) == pins[at] then return pins[at + 1], pins[at] end
  end
  return rest == "" and key:sub(1, ${MARKER.length}) == "${MARKER}" and escape or rest, ""
end

local function place(key)
  if selected ~= database then return nil, refusal("a key of another database", "select it before the script") end
  local prefix = prefixOf(key)
  local name = prefix .. key
  if prefix ~= homePrefix then
    if slotOf(name) ~= slot then
      if routing ~= "${Routing.fixed}" then stop(slotOf(name)) end
      return nil, {err = "CROSSSLOT The script uses key '" .. key:sub(1, 100) .. "' outside the slot of '"
        .. (firstKey or ""):sub(1, 100) .. "'. Pin them or give them one hash tag"}
    end
    routing, firstKey = "${Routing.fixed}", firstKey or key
    if prefix:sub(-1) == "}" then homePrefix = prefix end
  end
  stored[key] = name
  return name
end`;

const CALLS = `
local codes = {}

local function lookUp(name)
  local _, last = commands:find("," .. name .. "=", 1, true)
  return last and commands:match("^[^,]*", last + 1)
end

local function keyless(code, name, argument, ...)
  if code == "${Handling.select}" then
    local number = tonumber(tostring(argument):match("^%-?%d+$"))
    if not number then return {err = "ERR value is not an integer or out of range"} end
    if number < 0 or number >= databases then return {err = "ERR DB index is out of range"} end
    selected, stored = number, {}
    return {ok = "OK"}
  elseif code == "${Handling.keys}" then
    local pattern = tostring(argument)
    local prefix, pin = prefixOf(pattern)
    if prefix:sub(-1) ~= "}" or pin:find("[*?[\\\\]") then
      return refusal("KEYS", "its pattern must start with a pin, as other keys are on other shards")
    end
    local name, failure = place(pattern)
    local names = failure or redis.pcall("keys", name)
    for at = 1, #names do names[at] = userName(names[at]) end
    return names
  elseif routing == "${Routing.tentative}" then stop("?")
  elseif routing == "${Routing.lookAhead}" then
    channel = channel or name:lower() == "spublish" and slotOf(tostring(argument)) or tostring(argument)
    return 0
  end
  routing = "${Routing.fixed}"
  local space, number = tostring(argument):match("^__key(%l+)@(%d+)__:")
  if (space == "space" or space == "event") and #number < 10 and not number:find("^0.") and name:lower() == "publish" then
    return redis.pcall(name, argument, "${PUBLISHED}" .. redis.pcall("echo", ...))
  end
  return redis.pcall(name, argument, ...)
end

local function mapped(code, ...)
  local args, count, done, failure = {...}, select("#", ...), {}
  for at = 1, count do
    if type(args[at]) ~= "string" and type(args[at]) ~= "number" then return redis.pcall(...) end
  end
  local function word(at) return tostring(args[at]):sub(1, 12):lower() end
  local function keys(from, to, step)
    for at = from, math.min(to, count), step do
      if not (done[at] or failure) then
        local key = type(args[at]) == "number" and redis.pcall("echo", args[at]) or args[at]
        done[at], args[at] = true, stored[key]
        if not args[at] then args[at], failure = place(key) end
      end
    end
  end
  if code == "${Handling.select}" or code == "${Handling.keys}" or code == "${Handling.publish}" then
    if count == (code == "${Handling.publish}" and 3 or 2) then return keyless(code, ...) end
  elseif code == "${Handling.firstKey}" then keys(2, 2, 1)
  elseif code == "${Handling.copy}" then
    for at = 4, count do
      if word(at) == "db" then return refusal("COPY with DB", "it names another database") end
    end
    keys(2, 3, 1)
  elseif code == "${Handling.streams}" then
    local at = 2
    while at < count and word(at) ~= "streams" do at = at + (word(at) == "group" and 3 or 1) end
    if (count - at) % 2 == 0 then keys(at + 1, (at + count) / 2, 1) end
  elseif code:sub(1, 1) == "o" then
    keys(2, 2, 1)
    local at = tonumber(code:sub(2))
    while at < count do
      local option = word(at)
      if option == "store" or option == "storedist" then keys(at + 1, at + 1, 1)
      elseif (option == "by" or option == "get") and tostring(args[at + 1]):find("*", 1, true) then
        return refusal("SORT with a pattern", "it reads keys that it does not name")
      end
      at = at + (({by = 2, get = 2, count = 2, store = 2, storedist = 2, limit = 3})[option] or 1)
    end
  else
    for from, to, step, countAt in code:gmatch("(%d+) (%S+) (%d+) (%d+)") do
      from, to, step, countAt = from + 0, to + 0, step + 0, countAt + 0
      if countAt > 0 then to = from + ((tonumber(args[countAt]) or 0) - 1) * step
      elseif to < 0 then to = count + 1 + to end
      keys(from, to, step)
    end
  end
  if failure then return failure end
  local reply
  if count > 4 then reply = redis.pcall(args[1], args[2], args[3], args[4], unpack(args, 5, count))
  else reply = redis.pcall(unpack(args, 1, count)) end
  if type(reply) ~= "table" then return reply end
  if code:sub(-1) == "${Handling.keyInReply}" and reply[1] then reply[1] = userName(reply[1])
  elseif code == "${Handling.streams}" then
    for _, stream in ipairs(reply) do stream[1] = userName(stream[1]) end
    if reply.map then
      local streams = {}
      for name, entries in pairs(reply.map) do streams[userName(name)] = entries end
      reply.map = streams
    end
  end
  return reply
end

local function attempt(...)
  if direct then return redis.pcall(...) end
  if signal then stop() end
  local name, key = ...
  local code = codes[name]
  if not code then
    if type(name) ~= "string" then return redis.pcall(...) end
    code = lookUp(name:lower())
    codes[name] = code
  end
  if code == "${Handling.container}" then
    name = name .. "|" .. tostring(key)
    code = lookUp(name:lower())
  end
  local reply
  local oneKey = code == "${Handling.firstKey}" or code == "${Handling.everyKey}" and select("#", ...) == 2
  if oneKey and type(key) == "string" then
    local known, failure = stored[key]
    if not known then known, failure = place(key) end
    reply = failure or redis.pcall(name, known, select(3, ...))
  elseif code == "${Handling.asItIs}" then return redis.pcall(...)
  elseif code then reply = mapped(code, ...)
  elseif pcall(redis.acl_check_cmd, ...) then
    return refusal(name:gsub("|", " "):upper(), "it would see one shard, or keys that the proxy cannot find")
  else return redis.pcall(...) end
  if type(reply) == "table" and reply.err then
    reply.err = reply.err:gsub("${MARKER}d%d+:%w%w%w%w", ""):gsub("${MARKER}p%d+{%w+}", "")
  end
  return reply
end`;

// A node reports the line of the function that raised an error, which would be the wrapper's. It writes that line into
// the error, so the metatable that ignores the write and answers with the caller's line puts the user's in its place.
const STAND_INS = `
local api, globals, ready = {}, {}

local function call(...)
  local reply = attempt(...)
  if type(reply) ~= "table" or not reply.err then return reply end
  for level = 3, 9 do
    local source, line = select(2, pcall(error, "", level)):match("^(user_%a+):(%d+)")
    if source then
      error(setmetatable(reply, {__index = {source = "@" .. source, line = line}, __newindex = function() end}))
    end
  end
  error(reply)
end

local function unlessStopped(...)
  if signal then stop() end
  return ...
end

local function readOnly() error("Attempt to modify a readonly table", 2) end

local function seal(standIn, own, real)
  for name in pairs(standIn) do standIn[name] = nil end
  setmetatable(own, {__index = real})
  local hidden = setmetatable({}, {__newindex = readOnly})
  setmetatable(standIn, {__index = own, __newindex = readOnly, __metatable = hidden})
end

local own = {redis = api, server = api, _G = globals}
function own.pcall(...) return unlessStopped(pcall(...)) end
function own.xpcall(...) return unlessStopped(xpcall(...)) end`;

/** The other ways to the real `redis`. A script that names none of them does not pay for their stand-ins. */
const SIDE_DOORS = `
function own.loadstring(text, name)
  local compiled, failure = loadstring(text, name)
  if not compiled then return nil, failure end
  compiled, failure = loadstring("local SHADOWED=... return function(...) " .. text .. "\\nend", name or text)
  if not compiled then return nil, failure end
  return compiled(OWN)
end
function own.load(reader, name)
  local pieces = {}
  for piece in reader do
    if piece == "" then break end
    pieces[#pieces + 1] = piece
  end
  return own.loadstring(table.concat(pieces), name or "=(load)")
end
function own.getfenv(where)
  where = where or 1
  local found = getfenv(type(where) == "number" and where > 0 and where + 1 or where)
  return select(2, pcall(function() return found.redis end)) == redis and globals or found
end
function own.setmetatable(target, ...)
  if rawequal(target, globals) or rawequal(target, api) then error("Attempt to modify a readonly table", 2) end
  return (setmetatable(target, ...))
end`;

// The proxy puts guard keys behind the user's keys, and the mapping behind the user's arguments.
const RUN = `
local function enter(keys, args)
  if not ready then
    seal(api, {call = call, pcall = attempt}, redis)
    seal(globals, own, _G)
    ready = true
  end
  signal, channel, firstKey, homePrefix, direct = nil, nil, nil, nil, not keys
  if direct then return end
  local pop, guards, pinFields = table.remove
  routing, slot, database, guards, pinFields = pop(args):match("(%a)(%S+) (%d+) (%d) (%d+)")
  slot, database, pins, stored, slots = slot + 0, database + 0, {}, {}, {}
  selected, rest = database, pop(args)
  escape = rest == "" and pop(args)
  for at = pinFields + 0, 1, -1 do pins[at] = pop(args) end
  for _ = 1, guards + 0 do pop(keys) end
  for at = 1, #keys do
    local key = userName(keys[at])
    stored[key], keys[at] = keys[at], key
  end
  firstKey = keys[1]
  homePrefix = firstKey and stored[firstKey]:match("^${MARKER}p%d+{%w+}")
end

local function run(body, intact, keys, args, ...)
  enter(keys, args)
  if routing == "${Routing.lookAhead}" and not direct then
    pcall(body, ...)
    intact(api, globals)
    return signal or channel
  end
  local result = body(...)
  if not intact(api, globals) then error("Attempt to modify a readonly table") end
  if signal then stop() end
  local failure = not direct and type(result) == "table" and rawget(result, "err")
  local ambiguous = " MOVED ASK TRYAGAIN CLUSTERDOWN LOADING NOSCRIPT BUSY ${OWN_ERROR}${ROUTE_SIGNAL}"
  if type(failure) == "string"
    and (failure == "ERR Function not found" or ambiguous:find(" " .. failure:match("^%u*") .. " ", 1, true)) then
    return {err = "${OWN_ERROR}" .. failure}
  end
  return result
end`;

/** One line, so that the user's lines keep their numbers. */
export function oneLine(lua: string): string {
  return lua
    .replace(/\n\s*/g, " ")
    .replace(/("(?:[^"\\]|\\.)*")| ?(\.\.\.|\.\.|[=~<>]=|[-+*/%=<>,(){}[\]]) ?/g, "$1$2");
}

export interface RuntimeFacts {
  /** `,name=code` for each command that a script may call. */
  commands: string;
  databases: number;
}

/** The globals that a script must not reach directly. */
export function shadowedNames(sideDoors: boolean): string[] {
  return [
    "redis",
    "server",
    "_G",
    "pcall",
    "xpcall",
    ...(sideDoors ? ["loadstring", "load", "getfenv", "setmetatable"] : []),
  ];
}

/** Statements after which `api`, `own` and `run` are in scope. */
export function runtime({ commands, databases }: RuntimeFacts, sideDoors: boolean): string {
  const names = shadowedNames(true);
  const doors = SIDE_DOORS.replace("SHADOWED", names.join()).replace("OWN", names.map((name) => `own.${name}`).join());
  const body = oneLine([NAMES, CALLS, STAND_INS, sideDoors ? doors : "", RUN].join(""));
  return `local commands,databases="${commands}",${databases}${body}`;
}
