-- ${MARKER}prepare
-- KEYS[1] gets the record. ARGV: how many of them are its fields and values, those, then each part's key and commands.
local last = ARGV[1] + 1
redis.call('HSET', KEYS[1], unpack(ARGV, 2, last))
for at = last + 1, #ARGV, 2 do redis.call('SET', ARGV[at], ARGV[at + 1]) end
return 1
