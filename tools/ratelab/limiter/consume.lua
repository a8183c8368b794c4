-- Applies one increment to the windows of a rule atomically. Mirrors algorithms/memory_store.py.
--
-- KEYS: one for each window. ARGV: the time in microseconds; the cost, negative for a refund; 1 to consume the cost,
-- or 0 only to evaluate it; the windows, packed by redis_counters.py. The reply is the packed counter state.

local now, cost, may_consume = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3] == '1'
local call, format, floor, ceil, max, min = redis.call, string.format, math.floor, math.ceil, math.max, math.min

-- Adds one second, for a replica whose clock is behind.
local function format_ttl(micros)
  return format('%d', min(micros / 1000 + 1000, 2 ^ 52))
end

local algorithms = {}
-- $ALGORITHMS

local function evaluate_windows(amount)
  local remaining, reset, window_index
  local delay, consumers, position = 0, {}, 1
  for index, key in ipairs(KEYS) do
    local algorithm, length, limit, burst, max_delay, until_end, next_position = struct.unpack('<sddddd', ARGV[4], position)
    local window = { length = length, limit = limit, burst = burst, max_delay = max_delay, until_end = until_end }
    local other_remaining, other_reset, other_delay, consume = algorithms[algorithm](key, window, amount)
    local both_reject = index > 1 and other_remaining < 0 and remaining < 0
    if index == 1 or (both_reject and other_reset > reset) or (not both_reject and other_remaining < remaining) then
      remaining, reset, window_index = other_remaining, other_reset, index - 1
    end
    delay, consumers[index], position = max(delay, other_delay), consume, next_position
  end
  return remaining, reset, remaining >= 0 and delay or 0, window_index, consumers
end

local remaining, reset, delay, window_index, consumers = evaluate_windows(max(cost, 0))
if may_consume and (cost < 0 or (cost > 0 and remaining >= 0)) then
  for _, consume in ipairs(consumers) do consume(cost) end
  if cost < 0 then remaining, reset, delay, window_index = evaluate_windows(0) end
end
return struct.pack('<i8i8i8i8', cost < 0 and max(remaining, 0) or remaining, min(reset, 2 ^ 52), delay, window_index)
