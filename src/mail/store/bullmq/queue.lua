-- Every read and write of a mail queue that BullMQ's own scripts cannot do.
--
-- A job's progress lies in the fields `relaybus:*` of its hash, and decides what may happen to it. Its place
-- among BullMQ's lists follows from that in the same step, so a job that another program has moved is put
-- back. A job that has no such fields yet is queued.
--
-- KEYS[1] begins every key of the queue. ARGV[1] names an operation, and ARGV[2] has its arguments as JSON.

local call = redis.call
local prefix = KEYS[1]
local args = cjson.decode(ARGV[2])

local WAIT, PRIORITIZED, DELAYED = prefix .. "wait", prefix .. "prioritized", prefix .. "delayed"
local ACTIVE, COMPLETED, FAILED = prefix .. "active", prefix .. "completed", prefix .. "failed"
local META, MARKER, EVENTS = prefix .. "meta", prefix .. "marker", prefix .. "events"
-- Ids by the end of their lease.
local LEASES = prefix .. "relaybus:leases"
-- Finished jobs and stubs, as `state:time:id` in the order of that text.
local FINISHED = prefix .. "relaybus:finished"
local SETTINGS = prefix .. "relaybus:settings"

local PROGRESS, REVISION, TOKEN = "relaybus:progress", "relaybus:revision", "relaybus:token"
local STATE, DUE, RESULT = "relaybus:state", "relaybus:due", "relaybus:result"
-- The job's member of FINISHED.
local ENTRY = "relaybus:entry"
-- Marks a stub, and holds the id of the job that left it.
local STUB = "relaybus:stub"
-- In another program's job, the id of the stub that holds its idempotency key.
local KEY_STUB = "relaybus:keyStub"

-- What BullMQ multiplies a time and a priority by, to make a score.
local TICKS, RANKS = 4096, 4294967296
-- The most jobs that one call moves or looks at beyond those that it was asked for.
local BATCH = 1000

local function is_job(id)
  return call("TYPE", prefix .. id).ok == "hash" and call("HEXISTS", prefix .. id, "data") == 1
end

local function emit(event, id, ...)
  local kept = call("HGET", META, "opts.maxLenEvents") or 10000
  call("XADD", EVENTS, "MAXLEN", "~", kept, "*", "event", event, "jobId", id, ...)
end

-- BullMQ's lists ---------------------------------------------------------------------------------------

local function make_due(id, is_first)
  local priority = tonumber(call("HGET", prefix .. id, "priority")) or 0
  if priority == 0 then
    call(is_first and "RPUSH" or "LPUSH", WAIT, id)
  else
    local turn = is_first and 0 or call("INCR", prefix .. "pc") % RANKS
    call("ZADD", PRIORITIZED, priority * RANKS + turn, id)
  end
  call("HSET", prefix .. id, "delay", 0)
  emit("waiting", id)
end

-- Takes a job out of the list that it is in, and says whether that was the active one.
local function unlist(id)
  if call("LREM", ACTIVE, -1, id) == 1 then
    return true
  end
  for _, set in ipairs({ DELAYED, PRIORITIZED, FAILED, COMPLETED }) do
    if call("ZREM", set, id) == 1 then
      return false
    end
  end
  call("LREM", WAIT, 1, id)
  return false
end

-- A producer's deduplication that has no end of its own lasts until its job has finished.
local function end_deduplication(id)
  local name = call("HGET", prefix .. id, "deid")
  local key = name and prefix .. "de:" .. name
  if key and call("GET", key) == id and call("PTTL", key) == -1 then
    call("DEL", key)
  end
end

-- Puts a job that is in no list into the one that its progress calls for.
local function enlist(id, was_active)
  local job = prefix .. id
  local state, due, result = unpack(call("HMGET", job, STATE, DUE, RESULT))
  if call("ZSCORE", LEASES, id) then
    call("LPUSH", ACTIVE, id)
  elseif state == "queued" and tonumber(due) > args.now then
    call("ZADD", DELAYED, due * TICKS, id)
    call("HSET", job, "delay", due - args.now)
    call("ZADD", MARKER, due, "1")
    emit("delayed", id, "delay", due)
  elseif state == "queued" then
    make_due(id, was_active)
    call("ZADD", MARKER, 0, "0")
  else
    local set, event, field = FAILED, "failed", "failedReason"
    if state == "accepted" then
      set, event, field = COMPLETED, "completed", "returnvalue"
    end
    call("ZADD", set, args.now, id)
    call("HSET", job, field, result, "finishedOn", args.now)
    end_deduplication(id)
    -- No erasure reaches the stream, so it gets only the state and the code of a failure.
    emit(event, id, field, set == FAILED and string.match(result, "^[^:]*:?[^:]*") or result, "prev", "active")
  end
end

-- BullMQ serves jobs without a priority first. Here those with priority 1 go before them.
local function pop_due()
  if #call("ZRANGEBYSCORE", PRIORITIZED, 0, 2 * RANKS - 1, "LIMIT", 0, 1) == 0 then
    local id = call("RPOP", WAIT)
    if id then
      return id
    end
  end
  return call("ZPOPMIN", PRIORITIZED)[1]
end

local function last_score_due()
  return (args.now + 1) * TICKS - 1
end

-- Jobs -------------------------------------------------------------------------------------------------

-- The fields of `StoredJob`, in its order.
local function read(id)
  local job = prefix .. id
  local fits = call("HSTRLEN", job, "data") <= args.maxBytes
  local it = call("HMGET", job, "timestamp", "opts", "priority", PROGRESS, REVISION, TOKEN, STUB,
    "parentKey", "rjk")
  return {
    id, fits and call("HGET", job, "data"), it[1], it[2], it[3], it[4], it[5], it[6],
    call("ZSCORE", LEASES, id), it[7], (it[8] or it[9]) and 1 or 0,
  }
end

local function has_revision(id, revision)
  -- A job that has never been written has only the revision that it was read with.
  return (call("HGET", prefix .. id, REVISION) or revision) == revision
end

local function has_lock(id, token, now)
  local lease_end = tonumber(call("ZSCORE", LEASES, id)) or 0
  return call("GET", prefix .. id .. ":lock") == token and lease_end > now
end

local function holds(update)
  local id = update.id
  if update.guard == "revision" then
    return has_revision(id, update.expected)
  elseif update.guard == "lock" then
    return has_lock(id, update.expected, update.at)
  end
  return call("HGET", prefix .. id, TOKEN) == update.expected
end

local function set_entry(id, entry)
  local before = call("HGET", prefix .. id, ENTRY)
  if before then
    call("ZREM", FINISHED, before)
  end
  call("HSET", prefix .. id, ENTRY, entry)
  if entry ~= "" then
    call("ZADD", FINISHED, 0, entry)
  end
end

local function write(update)
  local id, job = update.id, prefix .. update.id
  call("HSET", job, PROGRESS, update.progress, REVISION, update.revision, TOKEN, update.token,
    STATE, update.state, DUE, update.due, RESULT, update.result, "atm", update.attempts)
  if update.data ~= "" then
    call("HSET", job, "data", update.data)
  end
  set_entry(id, update.entry)
  if update.leaseEnd > 0 then
    call("ZADD", LEASES, update.leaseEnd, id)
  else
    call("ZREM", LEASES, id)
    call("DEL", job .. ":lock")
    call("HDEL", job, "failedReason", "returnvalue", "finishedOn")
    enlist(id, unlist(id))
  end
end

local function add_stub(id, owner, stub)
  call("HSET", prefix .. id, "data", stub.data, STUB, owner)
  set_entry(id, stub.entry)
end

-- Whether this stub holds the key of another job, which is still there.
local function is_in_use(id)
  local owner = call("HGET", prefix .. id, STUB)
  return owner and owner ~= id and call("HGET", prefix .. owner, KEY_STUB) == id
end

-- Deletes a stub whose job somebody has removed, and says whether it did.
local function free_if_abandoned(id)
  local owner = call("HGET", prefix .. id, STUB)
  if not owner or owner == id or is_in_use(id) then
    return 0
  end
  set_entry(id, "")
  return call("DEL", prefix .. id)
end

-- A job that was removed under its lease may have been added anew, and that one has no lease.
local function has_lease(id)
  if call("HEXISTS", prefix .. id, REVISION) == 0 then
    call("ZREM", LEASES, id)
  end
  return call("ZSCORE", LEASES, id)
end

-- The ids in a range of FINISHED. The entries of jobs that another program has removed are dropped.
local function finished_ids(command, from, to, limit)
  local ids = {}
  while #ids < limit do
    local entries = call(command, FINISHED, from, to, "LIMIT", 0, limit - #ids)
    if #entries == 0 then
      break
    end
    for _, entry in ipairs(entries) do
      local id = string.match(entry, "^[^:]*:[^:]*:(.*)$")
      if call("HGET", prefix .. id, ENTRY) == entry then
        table.insert(ids, id)
      else
        call("ZREM", FINISHED, entry)
      end
      from = "(" .. entry
    end
  end
  return ids
end

local function each(items, answer)
  local answers = {}
  for at, item in ipairs(items) do
    answers[at] = answer(item)
  end
  return answers
end

local operations = {}

function operations.read()
  return each(args.ids, function(id)
    return is_job(id) and read(id)
  end)
end

function operations.claim()
  if call("HEXISTS", META, "paused") == 1 then
    return {}
  end
  for _, id in ipairs(call("ZRANGEBYSCORE", DELAYED, 0, last_score_due(), "LIMIT", 0, BATCH)) do
    call("ZREM", DELAYED, id)
    make_due(id, false)
  end
  local claimed, bytes = {}, 0
  for _ = 1, args.count + BATCH do
    local id = #claimed < args.count and pop_due()
    if not id then
      break
    end
    local job = prefix .. id
    if is_job(id) and call("HEXISTS", job, STUB) == 0 then
      -- Somebody has retried it, or has taken it for stalled. It may have gone out, so it goes back.
      -- `mail::bullmq::what_another_program_retries_is_not_sent` stages this.
      if (call("HGET", job, STATE) or "queued") ~= "queued" or has_lease(id) then
        enlist(id, false)
      else
        bytes = bytes + call("HSTRLEN", job, "data")
        if #claimed > 0 and bytes > args.bytes then
          make_due(id, true)
          break
        end
        call("LPUSH", ACTIVE, id)
        call("SET", job .. ":lock", args.token, "PX", args.leaseEnd - args.now)
        call("ZADD", LEASES, args.leaseEnd, id)
        call("HSET", job, TOKEN, args.token, REVISION, args.token, "processedOn", args.now)
        call("HINCRBY", job, "ats", 1)
        emit("active", id, "prev", "waiting")
        table.insert(claimed, read(id))
      end
    end
  end
  return claimed
end

function operations.renew()
  return each(args.leases, function(lease)
    local id, token = unpack(lease)
    if not (is_job(id) and has_lock(id, token, args.now)) then
      return 0
    end
    call("PEXPIRE", prefix .. id .. ":lock", args.leaseEnd - args.now)
    call("ZADD", LEASES, args.leaseEnd, id)
    call("HSET", prefix .. id, REVISION, args.revision)
    return 1
  end)
end

function operations.update()
  return each(args.updates, function(update)
    if not is_job(update.id) or call("HEXISTS", prefix .. update.id, STUB) == 1 then
      return 0
    end
    if holds(update) then
      write(update)
    end
    return call("HGET", prefix .. update.id, REVISION) == update.revision and 1 or 0
  end)
end

function operations.expired()
  local ids = {}
  for _, id in ipairs(call("ZRANGEBYSCORE", LEASES, 0, args.now, "LIMIT", 0, args.limit)) do
    if has_lease(id) then
      table.insert(ids, id)
    end
  end
  return ids
end

-- When the job that has waited longest was due, or the next one will be.
function operations.soonest()
  local soonest = tonumber(call("ZRANGE", DELAYED, 0, 0, "WITHSCORES")[2])
  soonest = soonest and math.floor(soonest / TICKS)
  local function consider(id)
    if id then
      local due, added, options = unpack(call("HMGET", prefix .. id, DUE, "timestamp", "opts"))
      local delay = string.match(options or "", '"delay":(%d+)') or 0
      due = math.min(tonumber(due) or (tonumber(added) or args.now) + delay, args.now)
      soonest = math.min(soonest or due, due)
    end
  end
  consider(call("LINDEX", WAIT, -1))
  consider(call("ZRANGE", PRIORITIZED, 0, 0)[1])
  consider(call("ZRANGEBYSCORE", PRIORITIZED, 2 * RANKS, "+inf", "LIMIT", 0, 1)[1])
  return soonest or false
end

-- The numbers of jobs that are due, delayed, leased, and past their checkpoint.
function operations.count_open()
  local late = call("ZCOUNT", DELAYED, 0, last_score_due())
  local leased, sending = call("ZRANGE", LEASES, 0, -1), 0
  for _, id in ipairs(leased) do
    sending = sending + (call("HGET", prefix .. id, STATE) == "sending" and 1 or 0)
  end
  local due = call("LLEN", WAIT) + call("ZCARD", PRIORITIZED) + late
  return { due, call("ZCARD", DELAYED) - late, #leased, sending }
end

function operations.count_finished()
  finished_ids("ZRANGEBYLEX", args.from, args.to, 1)
  return call("ZLEXCOUNT", FINISHED, args.from, args.to)
end

function operations.latest_finished()
  return finished_ids("ZREVRANGEBYLEX", args.to, args.from, args.limit)
end

-- Deletes each job that still has its revision, and leaves the stub that comes with it.
function operations.delete()
  return each(args.jobs, function(it)
    local job = prefix .. it.id
    -- Only what is still listed as it was. Its id may have been freed and taken again since.
    local entry = call("HGET", job, ENTRY) or ""
    if string.match(entry, "^[^:]*") ~= args.state or not has_revision(it.id, it.revision) then
      return 0
    end
    if is_in_use(it.id) then
      set_entry(it.id, args.stubsOfNow .. it.id)
      return 1
    end
    local key_stub = call("HGET", job, KEY_STUB)
    if key_stub and call("HGET", prefix .. key_stub, STUB) == it.id then
      call("HSET", prefix .. key_stub, STUB, key_stub)
    end
    if call("HEXISTS", job, STUB) == 0 then
      unlist(it.id)
    end
    set_entry(it.id, "")
    call("DEL", job, job .. ":logs")
    if type(it.stub) == "table" then
      add_stub(it.id, it.id, it.stub)
    end
    return 1
  end)
end

-- Takes a key's id for another job, unless something has it. Returns what has it now.
function operations.reserve()
  free_if_abandoned(args.id)
  if not is_job(args.id) and is_job(args.owner) then
    add_stub(args.id, args.owner, args.stub)
    call("HSET", prefix .. args.owner, KEY_STUB, args.id)
  end
  return read(args.id)
end

function operations.free_keys()
  return each(args.ids, free_if_abandoned)
end

-- Settings ---------------------------------------------------------------------------------------------

function operations.extend_pause()
  local before = tonumber(call("HGET", SETTINGS, "pausedUntil")) or 0
  return call("HSET", SETTINGS, "pausedUntil", math.max(before, args.pauseEnd))
end

-- In microseconds.
function operations.book()
  local start = math.max(tonumber(call("HGET", SETTINGS, "bookedUntil")) or 0, tonumber(args.from))
  call("HSET", SETTINGS, "bookedUntil", start + args.span)
  return start
end

function operations.replace_policy()
  if (tonumber(call("HGET", SETTINGS, "policyRevision")) or 0) ~= args.revision - 1 then
    return 0
  end
  call("HSET", SETTINGS, "policyRevision", args.revision, "policy", args.policy)
  return 1
end

-- Adds lines to jobs' logs. A line that marks an enqueue goes only into an empty one.
function operations.log()
  return each(args.lines, function(line)
    local log = prefix .. line.id .. ":logs"
    local is_wanted = is_job(line.id)
    if line.isFirst then
      is_wanted = not is_wanted and call("EXISTS", log) == 0
    end
    if is_wanted then
      call("RPUSH", log, line.text)
      call("LTRIM", log, -args.kept, -1)
    end
    return is_wanted and 1 or 0
  end)
end

function operations.erase_logs()
  for _, id in ipairs(args.ids) do
    local log = prefix .. id .. ":logs"
    for at, line in ipairs(call("LRANGE", log, 0, -1)) do
      local is_json, entry = pcall(cjson.decode, line)
      if is_json and type(entry) == "table" and type(entry.failure) == "table" then
        entry.failure.message = args.erased
        call("LSET", log, at - 1, cjson.encode(entry))
      end
    end
  end
  return 1
end

return operations[ARGV[1]]()
