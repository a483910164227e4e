-- The operations of a store in Valkey. As one script, each is atomic and takes one round trip.
--
--   OWNER:KEY     an entry, which Valkey expires by itself
--   index:OWNER   a hash from "key KEY" to its group's name, and from "group NAME" to its size and keys, as JSON
--   uses:OWNER    the owner's groups, sorted by their last use
--   sizes         the owners, sorted by the bytes that they hold
--
-- An entry that is not in the index, such as one of an earlier release, is a group of its own.

local operation, owner, lifetime, with_grace = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local FIRST_ARGUMENT = 5
local call, clock = redis.call, redis.call("TIME")
local now = clock[1] * 1000 + clock[2] / 1000

local sizes = "toolcall-proxy:sizes"
local function entry(whose, key) return "toolcall-proxy:" .. whose .. ":" .. key end
local function index(whose) return "toolcall-proxy:index:" .. whose end
local function uses(whose) return "toolcall-proxy:uses:" .. whose end

local function read_group(whose, name)
  local json = name and call("HGET", index(whose), "group " .. name)
  return json and cjson.decode(json)
end

local function delete_group(whose, name)
  local group = read_group(whose, name) or {size = 0, keys = {}}
  call("ZREM", uses(whose), name)
  call("HDEL", index(whose), "group " .. name)
  for _, key in ipairs(group.keys) do
    call("DEL", entry(whose, key))
    call("HDEL", index(whose), "key " .. key)
  end
  call("ZINCRBY", sizes, 0 - group.size, whose)
end

local function renew(keys)
  for _, key in ipairs(keys) do call("PEXPIRE", entry(owner, key), with_grace) end
  for _, key in ipairs({index(owner), uses(owner), sizes}) do call("PEXPIRE", key, with_grace) end
end

-- Removes expired groups from the index and the sizes, a few at a time. Returns the bytes that all owners hold.
local function sweep()
  local total = 0
  for _, whose in ipairs(call("ZRANGE", sizes, 0, -1)) do
    for _, name in ipairs(call("ZRANGE", uses(whose), 0, now - with_grace, "BYSCORE", "LIMIT", 0, 100)) do
      delete_group(whose, name)
    end
    if call("EXISTS", uses(whose)) == 0 then call("ZREM", sizes, whose) end
    total = total + (call("ZSCORE", sizes, whose) or 0)
  end
  return total
end

local operations = {}

-- Takes keys, and returns their values.
function operations.get()
  local values = {}
  for at = FIRST_ARGUMENT, #ARGV do
    local key = ARGV[at]
    local value = call("GET", entry(owner, key))
    values[#values + 1] = value
    if value then
      local name = call("HGET", index(owner), "key " .. key)
      if call("PTTL", entry(owner, key)) < lifetime then renew((read_group(owner, name) or {keys = {key}}).keys) end
      -- A failure is ignored, because a full server rejects writes but can still be read.
      if name then redis.pcall("ZADD", uses(owner), now, name) end
    end
  end
  return values
end

-- Takes a group's name, the entries' size, the store's size or 0 for none, and pairs of a key and a value.
-- Returns the number of groups that were evicted, or -1 if the new one was among them.
function operations.put()
  local name, size, limit = ARGV[FIRST_ARGUMENT], ARGV[FIRST_ARGUMENT + 1], tonumber(ARGV[FIRST_ARGUMENT + 2])
  local group = read_group(owner, name) or {size = 0, keys = {}}
  for at = FIRST_ARGUMENT + 3, #ARGV, 2 do
    call("SET", entry(owner, ARGV[at]), ARGV[at + 1], "PX", with_grace)
    call("HSET", index(owner), "key " .. ARGV[at], name)
    table.insert(group.keys, ARGV[at])
  end
  group.size = group.size + size
  call("HSET", index(owner), "group " .. name, cjson.encode(group))
  call("ZADD", uses(owner), now, name)
  call("ZINCRBY", sizes, size, owner)
  renew(group.keys)

  local evicted = 0
  while sweep() > limit and limit > 0 do
    local largest = call("ZRANGE", sizes, -1, -1)[1]
    local oldest = call("ZRANGE", uses(largest), 0, 0)[1]
    delete_group(largest, oldest)
    if largest == owner and oldest == name then return -1 end
    evicted = evicted + 1
  end
  return evicted
end

-- Takes keys, and returns how many of them existed.
function operations.delete()
  local found = 0
  for at = FIRST_ARGUMENT, #ARGV do
    found = found + call("DEL", entry(owner, ARGV[at]))
    local name = call("HGET", index(owner), "key " .. ARGV[at])
    if name then delete_group(owner, name) end
  end
  return found
end

return operations[operation]()
