// The Lua for a read-only account's script where no key is mapped. The node's read-only form stops writes, but lets a
// script call some commands that the account's role forbids, such as SLOWLOG RESET.

/** `forbidden` is `,name,` for each of them. Like a node, it reads a name up to its first zero byte. */
export const CONFINED_CALLS = `
local signal, stop
local real, type, lower, match, find = redis, type, string.lower, string.match, string.find

local function word(argument) return type(argument) == "string" and lower(match(argument, "^%Z*")) or "" end

local function attempt(...)
  local first, second = ...
  local name = word(first)
  if find(forbidden, "," .. name .. "|", 1, true) then name = name .. "|" .. word(second) end
  if not find(forbidden, "," .. name .. ",", 1, true) then return real.pcall(...) end
  return {err = "NOPERM a read-only account has no permissions to run the '" .. name .. "' command"}
end`;

export const CONFINED_RUN = `
seal(api, {call = call, pcall = attempt}, real)
seal(globals, own, _G)

local function run(body, intact)
  local result = body()
  if not intact(api, globals) then error("Attempt to modify a readonly table") end
  return result
end`;
