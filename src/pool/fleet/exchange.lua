-- One pooler's exchange with the fleet. Time is Redis's, so the poolers' clocks need not agree.
--
-- KEYS: the set of poolers, the set of cancel requests, then a hash for each cap, then a string for each rate.
-- ARGV: pooler, lease in ms, whether the pooler stays, number of caps,
--       then (limit, want, holding, stays) for each cap, then (microseconds a token, spent) for each rate,
--       then a cancel request's lifetime in ms, the number of new ones, those, and the ones acted on.
-- Returns the number of poolers, a lease for each cap, microseconds until each bucket is full, and the
-- cancel requests.

local me, lease, stays, caps = ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1', tonumber(ARGV[4])
local time = redis.call('TIME')
local micros = time[1] * 1e6 + time[2]
local now = math.floor(micros / 1000)

-- Deals `left` out evenly, nobody beyond its `ceiling`; those first in the list get the odd ones.
local function deal(poolers, left, ceiling)
  while left > 0 do
    local takers = {}
    for _, pooler in ipairs(poolers) do
      if pooler.due < ceiling(pooler) then takers[#takers + 1] = pooler end
    end
    if #takers == 0 then break end
    local each = math.max(1, math.floor(left / #takers))
    for _, pooler in ipairs(takers) do
      local more = math.min(each, left, ceiling(pooler) - pooler.due)
      pooler.due, left = pooler.due + more, left - more
    end
  end
  return left
end

local function lease_cap(key, limit, want, holding)
  local mine = { id = me, booked = holding, want = want, due = 0 }
  local poolers, free = { mine }, limit
  local fields = redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    local booked, wants, expires = string.match(fields[i + 1], '^(%d+) (%d+) (%d+)$')
    if not expires or tonumber(expires) < now then
      redis.call('HDEL', key, fields[i])
    elseif fields[i] ~= me then
      poolers[#poolers + 1] = { id = fields[i], booked = tonumber(booked), want = tonumber(wants), due = 0 }
      free = free - booked
    end
  end

  -- The order turns every second, so that a cap smaller than the fleet shuts no pooler out.
  table.sort(poolers, function(a, b) return a.id < b.id end)
  for _ = 1, time[1] % #poolers do table.insert(poolers, table.remove(poolers, 1)) end
  local spare = deal(poolers, limit, function(pooler) return pooler.want end)

  -- What nobody wants is leased in advance, the odd ones to whoever has them already.
  table.sort(poolers, function(a, b)
    if a.booked - a.due ~= b.booked - b.due then return a.booked - a.due > b.booked - b.due end
    return a.id < b.id
  end)
  deal(poolers, spare, function() return limit end)

  -- What it holds stays booked until it reports less, so a connection is never leased twice.
  local allowed = math.max(0, math.min(mine.due, free))
  redis.call('HSET', key, me, string.format('%d %d %d', math.max(allowed, holding), want, now + lease))
  redis.call('PEXPIRE', key, lease)
  return allowed
end

local function spend(key, interval, spent)
  local full_at = math.max(tonumber(redis.call('GET', key)) or 0, micros) + interval * spent
  if spent > 0 then
    redis.call('SET', key, string.format('%.0f', full_at), 'PX', math.ceil((full_at - micros) / 1000) + 1)
  end
  return full_at - micros
end

redis.call('ZADD', KEYS[1], stays and now + lease or 0, me)
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now)
redis.call('PEXPIRE', KEYS[1], lease)

local leases, refills, at = {}, {}, 5
for i = 1, caps do
  if ARGV[at + 3] == '1' then
    leases[i] = lease_cap(KEYS[2 + i], tonumber(ARGV[at]), tonumber(ARGV[at + 1]), tonumber(ARGV[at + 2]))
  else
    redis.call('HDEL', KEYS[2 + i], me)
    leases[i] = 0
  end
  at = at + 4
end
for i = 1, #KEYS - 2 - caps do
  refills[i] = spend(KEYS[2 + caps + i], tonumber(ARGV[at]), tonumber(ARGV[at + 1]))
  at = at + 2
end

local lifetime, last_new = tonumber(ARGV[at]), at + 1 + tonumber(ARGV[at + 1])
for i = at + 2, last_new do
  redis.call('ZADD', KEYS[2], now + lifetime, ARGV[i])
  redis.call('PEXPIRE', KEYS[2], lifetime)
end
for i = last_new + 1, #ARGV do redis.call('ZREM', KEYS[2], ARGV[i]) end
redis.call('ZREMRANGEBYSCORE', KEYS[2], 0, now)
return { redis.call('ZCARD', KEYS[1]), leases, refills, redis.call('ZRANGE', KEYS[2], 0, -1) }
