-- This script makes every write to a mail queue, and the reads that must see one instant. It works
-- on BullMQ's own keys.
--
-- A job's progress is stored in the fields `relaybus:*` of its hash, and only the progress decides
-- what may happen to the job. Each write also puts the job into the BullMQ list that fits its
-- progress, so a job that another program has moved is put back. A job that has no such fields yet
-- is queued.
--
-- KEYS[1] is the prefix of every key of the queue. ARGV[1] names an operation, and ARGV[2] has its
-- arguments as JSON.

local call = redis.call
local prefix = KEYS[1]
local args = cjson.decode(ARGV[2])

local WAIT, PRIORITIZED, DELAYED = prefix .. "wait", prefix .. "prioritized", prefix .. "delayed"
local ACTIVE, COMPLETED, FAILED = prefix .. "active", prefix .. "completed", prefix .. "failed"
-- BullMQ 5 keeps the waiting jobs of a paused queue in this list. Version 6 leaves them in WAIT.
local PAUSED = prefix .. "paused"
local META, MARKER, EVENTS = prefix .. "meta", prefix .. "marker", prefix .. "events"
local SETS = { DELAYED, PRIORITIZED, FAILED, COMPLETED, prefix .. "waiting-children" }
-- The ids of the leased jobs, each scored by the end of its lease.
local LEASES = prefix .. "relaybus:leases"
-- The index of finished jobs and stubs. Its members are `state:time:id`, and sort as text.
local FINISHED = prefix .. "relaybus:finished"
local SETTINGS = prefix .. "relaybus:settings"
-- The prefix of one sorted set for each reason why jobs are put off. A set scores its jobs by when
-- they were first due.
local PUT_OFF = prefix .. "relaybus:putOff:"
-- The prefix of one sorted set for each of the options `removeOnComplete` and `removeOnFail`. A set
-- holds the finished jobs whose ids its option has yet to free.
local REMOVABLE = prefix .. "relaybus:removable:"

local PROGRESS, REVISION, TOKEN = "relaybus:progress", "relaybus:revision", "relaybus:token"
local STATE, DUE, RESULT = "relaybus:state", "relaybus:due", "relaybus:result"
-- This field holds the job's member of FINISHED.
local ENTRY = "relaybus:entry"
-- Only a stub has this field. It holds the id of the job that left the stub.
local STUB = "relaybus:stub"
-- A job that another program added has this field if a stub holds its idempotency key. It holds the
-- id of that stub.
local KEY_STUB = "relaybus:keyStub"
local PUT_OFF_BY = "relaybus:putOffBy"
-- When a job is moved to a new id, the key made of its former id and this suffix holds the new id
-- for a while.
local MOVED, MOVED_MILLIS = ":relaybus:moved", 60000

-- BullMQ makes a score by multiplying a time by TICKS, or a priority by RANKS.
local TICKS, RANKS = 4096, 4294967296
-- The most jobs that one call moves or looks at beyond those that it was asked for.
local BATCH = 1000
-- How many events the stream keeps, unless a producer has said otherwise.
local EVENTS_KEPT = 10000
-- While mail of low priority waits, it gets at least one in this many starts.
local LOW_TURN = 10
-- How long the search for jobs that are in no list pauses after it has seen every key.
local RELIST_MILLIS = 600000

-- A server at its `maxmemory` refuses a script's first write if that write may take memory, and
-- never refuses a later one. So each operation that writes begins with one of the next two
-- functions, which decides whether a full server runs it.

-- Makes a full server refuse the operation.
local function need_room()
  call("HSETNX", META, "opts.maxLenEvents", EVENTS_KEPT)
end

-- Makes a full server run the operation, by deleting a field that does not exist. It is for
-- operations that finish work which has begun, that free memory, or that an operator needs to
-- recover.
local function even_if_full()
  call("HDEL", SETTINGS, "")
end

local function is_paused()
  return call("HEXISTS", META, "paused") == 1
end

-- Whether this id comes from BullMQ's counter, so that no producer can choose it.
local function is_numbered(id)
  return string.match(id, "^[1-9]%d*$") ~= nil
end

local function next_id()
  return tostring(call("INCR", prefix .. "id"))
end

local function options_of(json)
  local is_json, options = pcall(cjson.decode, json or "")
  return is_json and type(options) == "table" and options or {}
end

local function is_job(id)
  return call("TYPE", prefix .. id).ok == "hash" and call("HEXISTS", prefix .. id, "data") == 1
end

local function emit(event, id, ...)
  local kept = call("HGET", META, "opts.maxLenEvents") or EVENTS_KEPT
  call("XADD", EVENTS, "MAXLEN", "~", kept, "*", "event", event, "jobId", id, ...)
end

-- BullMQ's lists ---------------------------------------------------------------------------------------

local function priority_of(id)
  return tonumber(call("HGET", prefix .. id, "priority")) or 0
end

local function make_due(id, is_first)
  local priority = priority_of(id)
  if priority == 0 then
    call(is_first and "RPUSH" or "LPUSH", WAIT, id)
  else
    local turn = is_first and 0 or call("INCR", prefix .. "pc") % RANKS
    call("ZADD", PRIORITIZED, priority * RANKS + turn, id)
  end
  call("HSET", prefix .. id, "delay", 0)
  emit("waiting", id)
end

-- Takes a job out of the list that it is in, and says whether that list was ACTIVE.
local function unlist(id)
  if call("LREM", ACTIVE, -1, id) == 1 then
    return true
  end
  for _, set in ipairs(SETS) do
    if call("ZREM", set, id) == 1 then
      return false
    end
  end
  if call("LREM", WAIT, 1, id) == 0 then
    call("LREM", PAUSED, 1, id)
  end
  return false
end

-- Puts a job that is in no list into the one that its progress calls for.
local function enlist(id, was_active)
  local job = prefix .. id
  local state, due, result = unpack(call("HMGET", job, STATE, DUE, RESULT))
  if call("ZSCORE", LEASES, id) then
    call("LPUSH", ACTIVE, id)
  elseif state == "queued" and (tonumber(due) > args.now or is_paused() and priority_of(id) == 0) then
    -- BullMQ 5 pauses and resumes by renaming WAIT and PAUSED over each other, and version 6 reads
    -- only WAIT. So while the queue is paused, a job could be lost from either list, and a due job
    -- waits in DELAYED instead.
    local turn = call("ZCOUNT", DELAYED, due * TICKS, (due + 1) * TICKS - 2)
    call("ZADD", DELAYED, due * TICKS + math.min(turn, TICKS - 1), id)
    call("HSET", job, "delay", math.max(due - args.now, 0))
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
    -- An erasure cannot change the event stream, so the stream gets only the state and the code of
    -- a failure, and not its text.
    emit(event, id, field, set == FAILED and string.match(result, "^[^:]*:?[^:]*") or result, "prev", "active")
  end
end

local function first_low()
  return call("ZRANGEBYSCORE", PRIORITIZED, 2 * RANKS, "+inf", "LIMIT", 0, 1)[1]
end

-- Takes the next due job out of its list. BullMQ would serve the jobs without a priority first.
-- Here, jobs with priority 1 go before them, and jobs with any other priority go after them but
-- keep a share of the starts.
local function pop_due()
  local low = first_low()
  local id = call("ZRANGEBYSCORE", PRIORITIZED, 0, 2 * RANKS - 1, "LIMIT", 0, 1)[1]
  if not (low and call("HINCRBY", SETTINGS, "startsBeforeLow", 1) >= LOW_TURN) then
    -- A resume by version 6 takes several steps to empty PAUSED and may be cut off, so jobs can be
    -- left there.
    id = id or call("RPOP", PAUSED) or call("RPOP", WAIT)
    if id then
      call("ZREM", PRIORITIZED, id)
      return id
    end
  end
  if low then
    call("HDEL", SETTINGS, "startsBeforeLow")
    call("ZREM", PRIORITIZED, low)
  end
  return low
end

local function last_score_due()
  return (args.now + 1) * TICKS - 1
end

-- Jobs -------------------------------------------------------------------------------------------------

-- Reads a job. `Fields` in `stored.rs` decodes the answer, and depends on this order.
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

local function first_due(id)
  local added, options = unpack(call("HMGET", prefix .. id, "timestamp", "opts"))
  return (tonumber(added) or args.now) + (tonumber(options_of(options).delay) or 0)
end

local function has_revision(id, revision)
  local stored = call("HGET", prefix .. id, REVISION)
  if stored then
    return stored == revision
  end
  -- The job has not been written since it was added. An outbox's job then has its revision only in
  -- its data, and any other job has the revision `added`. So a revision that was read from an
  -- earlier job with this id does not match a job that another program has added since.
  return revision == "added" or string.find(call("HGET", prefix .. id, "data"), '^{%s*"relaybus"') ~= nil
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

local function set_put_off(id, reason, since)
  local before = call("HGET", prefix .. id, PUT_OFF_BY)
  if before then
    call("ZREM", PUT_OFF .. before, id)
    call("HDEL", prefix .. id, PUT_OFF_BY)
  end
  if reason ~= "" then
    call("ZADD", PUT_OFF .. reason, since, id)
    call("HSET", prefix .. id, PUT_OFF_BY, reason)
  end
end

local function add_job(id, name, data, options_json, added_at)
  local options = options_of(options_json)
  call("HSET", prefix .. id, "name", name, "data", data, "opts", options_json, "timestamp", added_at,
    "priority", options.priority or 0, STATE, "queued", DUE, added_at + (options.delay or 0))
  emit("added", id, "name", name)
  enlist(id, false)
end

-- Ends a producer's BullMQ deduplication that has no time limit, since that lasts only until its
-- job has finished. With `keepLastIfActive`, the last job that it held back meanwhile is added now.
local function end_deduplication(id)
  local name = call("HGET", prefix .. id, "deid")
  local key = name and prefix .. "de:" .. name
  if not (key and call("GET", key) == id and call("PTTL", key) == -1) then
    return
  end
  local held = call("HMGET", prefix .. "dn:" .. name, "name", "data", "opts", "jid")
  call("DEL", key, prefix .. "dn:" .. name)
  if held[2] then
    local is_free = held[4] and call("EXISTS", prefix .. held[4]) == 0
    local successor = is_free and held[4] or next_id()
    add_job(successor, held[1], held[2], held[3], args.now)
    call("HSET", prefix .. successor, "deid", name)
    call("SET", key, successor)
  end
end

-- Lets a producer use a finished job's id again. The job is not deleted, because the queue's
-- retention applies to it and an operator may have to decide about it. It moves to the next number
-- of BullMQ's counter.
local function free_id(id)
  local job = prefix .. id
  local entry, stub, key_stub = unpack(call("HMGET", job, ENTRY, STUB, KEY_STUB))
  if is_numbered(id) or not entry or entry == "" then
    return
  end
  set_entry(id, "")
  if stub then
    call("DEL", job)
    return
  end
  local new_id = next_id()
  call("RENAME", job, prefix .. new_id)
  if call("EXISTS", job .. ":logs") == 1 then
    call("RENAME", job .. ":logs", prefix .. new_id .. ":logs")
  end
  call("SET", job .. MOVED, new_id, "PX", MOVED_MILLIS)
  set_entry(new_id, string.match(entry, "^[^:]*:[^:]*:") .. new_id)
  for _, set in ipairs({ COMPLETED, FAILED }) do
    local score = call("ZSCORE", set, id)
    if score then
      call("ZREM", set, id)
      call("ZADD", set, score, new_id)
    end
  end
  if key_stub and call("HGET", prefix .. key_stub, STUB) == id then
    call("HSET", prefix .. key_stub, STUB, new_id)
  end
end

-- Applies `removeOnComplete` or `removeOnFail` after a job has finished. Where BullMQ would remove
-- jobs, this only frees their ids.
local function apply_remove_option(id, state)
  local options = options_of(call("HGET", prefix .. id, "opts"))
  local is_done = state == "accepted" or (state == "cancelled" and options.removeOnComplete)
  local name = is_done and "removeOnComplete" or "removeOnFail"
  local option = options[name]
  local keep = type(option) == "table" and option or { count = option == true and 0 or option }
  local count, age = tonumber(keep.count), tonumber(keep.age)
  if count == 0 then
    free_id(id)
  elseif (count and count > 0) or age then
    local set = REMOVABLE .. name
    call("ZADD", set, args.now, id)
    local surplus = count and count > 0 and call("ZCARD", set) - math.floor(count) or 0
    local aged = age and call("ZCOUNT", set, "-inf", args.now - age * 1000) or 0
    for _ = 1, math.min(math.max(surplus, aged), BATCH) do
      free_id(call("ZPOPMIN", set)[1])
    end
  end
end

local function write(update)
  local id, job = update.id, prefix .. update.id
  call("HSET", job, PROGRESS, update.progress, REVISION, update.revision, TOKEN, update.token,
    STATE, update.state, DUE, update.due, RESULT, update.result, "atm", update.attempts)
  if update.data ~= "" then
    call("HSET", job, "data", update.data)
  end
  if update.priority > 0 and priority_of(id) == 0 then
    call("HSET", job, "priority", update.priority)
  end
  set_entry(id, update.entry)
  set_put_off(id, update.putOffBy, update.queuedAt)
  if update.leaseEnd > 0 then
    call("ZADD", LEASES, update.leaseEnd, id)
  else
    call("ZREM", LEASES, id)
    call("DEL", job .. ":lock")
    call("HDEL", job, "failedReason", "returnvalue", "finishedOn")
    enlist(id, unlist(id))
  end
  if update.entry ~= "" then
    end_deduplication(id)
    apply_remove_option(id, update.state)
  end
end

local function add_stub(id, owner, stub)
  call("HSET", prefix .. id, "data", stub.data, STUB, owner)
  set_entry(id, stub.entry)
end

-- Whether this stub holds the idempotency key of another job that still exists.
local function is_in_use(id)
  local owner = call("HGET", prefix .. id, STUB)
  return owner and owner ~= id and call("HGET", prefix .. owner, KEY_STUB) == id
end

-- Deletes a stub that holds the idempotency key of a job which another program has removed.
local function free_if_abandoned(id)
  local owner = call("HGET", prefix .. id, STUB)
  if owner and owner ~= id and not is_in_use(id) then
    set_entry(id, "")
    call("DEL", prefix .. id)
  end
end

-- Whether a job is leased. Another program may have removed a leased job and added a new one with
-- its id. The new job has no revision yet, and the old job's lease is dropped.
local function has_lease(id)
  if call("HEXISTS", prefix .. id, REVISION) == 0 then
    call("ZREM", LEASES, id)
  end
  return call("ZSCORE", LEASES, id)
end

-- Returns the ids in a range of FINISHED. It drops the entries of jobs that another program has
-- removed.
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

-- Adds each job whose id is free, and says whether it did.
function operations.add()
  need_room()
  return each(args.jobs, function(it)
    -- BullMQ raises its counter for every job. For a duplicate, this is also the only write, and
    -- gives the server something to confirm.
    next_id()
    free_if_abandoned(it.id)
    if call("EXISTS", prefix .. it.id) == 1 then
      return 0
    end
    add_job(it.id, "mail", it.data, it.options, it.addedAt)
    return 1
  end)
end

function operations.claim()
  if is_paused() then
    return {}
  end
  need_room()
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
      -- If the job is finished or leased, another program has retried it or taken it for stalled.
      -- It may have gone out, so it goes back to its list and is not claimed.
      -- `mail::bullmq::what_another_program_retries_is_not_sent` tests this.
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
  even_if_full()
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
  even_if_full()
  return each(args.updates, function(update)
    if not is_job(update.id) or call("HEXISTS", prefix .. update.id, STUB) == 1 then
      return 0
    end
    if holds(update) then
      write(update)
      return 1
    end
    return call("HGET", prefix .. update.id, REVISION) == update.revision and 1 or 0
  end)
end

function operations.expired()
  even_if_full()
  local ids = {}
  for _, id in ipairs(call("ZRANGEBYSCORE", LEASES, 0, args.now, "LIMIT", 0, args.limit)) do
    if has_lease(id) then
      table.insert(ids, id)
    end
  end
  return ids
end

-- Scans the next few of the server's keys. Returns the next cursor, and the ids of the queue's jobs
-- among those keys.
local function scan(cursor)
  local pattern = string.gsub(prefix, "%p", "\\%0") .. "*"
  local page, ids = call("SCAN", cursor, "MATCH", pattern, "COUNT", BATCH), {}
  for _, key in ipairs(page[2]) do
    local id = string.sub(key, #prefix + 1)
    -- BullMQ's other hashes, such as a job scheduler's, have a colon in their names.
    if not string.find(id, ":") and is_job(id) then
      table.insert(ids, id)
    end
  end
  return { page[1], ids }
end

function operations.scan()
  return scan(args.cursor)
end

-- Whether this job waits and is in none of the sorted sets. A job without stored progress counts as
-- waiting only if no worker of another program has begun or finished it.
local function is_unlisted(id)
  local state, begun = unpack(call("HMGET", prefix .. id, STATE, "processedOn"))
  local is_waiting = state == "queued" or not (state or begun or call("HGET", prefix .. id, "finishedOn"))
  local is_held = call("ZSCORE", LEASES, id) or call("EXISTS", prefix .. id .. ":lock") == 1
  if not is_waiting or is_held or call("HEXISTS", prefix .. id, STUB) == 1 then
    return false
  end
  for _, set in ipairs(SETS) do
    if call("ZSCORE", set, id) then
      return false
    end
  end
  return true
end

-- Scans the next few of the server's keys, queues the jobs that are in no list, and counts them.
-- Jobs drop out of the lists when programs with different versions of BullMQ pause and resume a
-- queue. It runs only while WAIT and PAUSED are empty, because searching a list is slow.
function operations.relist()
  local cursor, rests_until = unpack(call("HMGET", SETTINGS, "relistCursor", "relistAt"))
  if call("EXISTS", WAIT, PAUSED) > 0 or (tonumber(rests_until) or 0) > args.now then
    return 0
  end
  even_if_full()
  local next_cursor, ids = unpack(scan(cursor or 0))
  local found = {}
  for _, id in ipairs(ids) do
    if not found[id] and is_unlisted(id) then
      found[id] = true
      table.insert(found, id)
      call("HSETNX", prefix .. id, STATE, "queued")
      call("HSETNX", prefix .. id, DUE, first_due(id))
      call("LREM", ACTIVE, 0, id)
      enlist(id, false)
    end
  end
  local rest_end = next_cursor == "0" and args.now + RELIST_MILLIS or 0
  call("HSET", SETTINGS, "relistCursor", next_cursor, "relistAt", rest_end)
  return #found
end

-- Returns for each reason the id of the job that has been put off longest.
function operations.longest_put_off()
  return each(args.reasons, function(reason)
    for _ = 1, BATCH do
      local id = call("ZRANGE", PUT_OFF .. reason, 0, 0)[1]
      if not id or call("HGET", prefix .. id, PUT_OFF_BY) == reason then
        return id or false
      end
      -- Another program has removed this job.
      call("ZREM", PUT_OFF .. reason, id)
    end
    return false
  end)
end

-- Returns the earliest due time of the waiting jobs, which may be in the future.
function operations.soonest()
  local soonest = tonumber(call("ZRANGE", DELAYED, 0, 0, "WITHSCORES")[2])
  soonest = soonest and math.floor(soonest / TICKS)
  local function consider(id)
    if id then
      local due = math.min(tonumber(call("HGET", prefix .. id, DUE)) or first_due(id), args.now)
      soonest = math.min(soonest or due, due)
    end
  end
  consider(call("LINDEX", WAIT, -1))
  consider(call("LINDEX", PAUSED, -1))
  consider(call("ZRANGE", PRIORITIZED, 0, 0)[1])
  consider(first_low())
  return soonest or false
end

-- Counts the jobs that are due, delayed, leased, and past their checkpoint.
function operations.count_open()
  local late = call("ZCOUNT", DELAYED, 0, last_score_due())
  local leased, sending = call("ZRANGE", LEASES, 0, -1), 0
  for _, id in ipairs(leased) do
    sending = sending + (call("HGET", prefix .. id, STATE) == "sending" and 1 or 0)
  end
  local due = call("LLEN", WAIT) + call("LLEN", PAUSED) + call("ZCARD", PRIORITIZED) + late
  return { due, call("ZCARD", DELAYED) - late, #leased, sending }
end

function operations.count_finished()
  finished_ids("ZRANGEBYLEX", args.from, args.to, 1)
  return call("ZLEXCOUNT", FINISHED, args.from, args.to)
end

function operations.latest_finished()
  return finished_ids("ZREVRANGEBYLEX", args.to, args.from, args.limit)
end

-- Deletes each job that still has the given revision. If a stub is given with a job, the stub takes
-- its place.
function operations.delete()
  even_if_full()
  return each(args.jobs, function(it)
    local job = prefix .. it.id
    -- The job must still be listed under this state, because its id may have been freed and taken
    -- by another job since it was read.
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

-- Reserves the id that an idempotency key derives to for the job `owner`, by storing a stub there
-- unless the id is taken. Returns the job or stub that has the id afterwards.
function operations.reserve()
  even_if_full()
  free_if_abandoned(args.id)
  if not is_job(args.id) and is_job(args.owner) then
    add_stub(args.id, args.owner, args.stub)
    call("HSET", prefix .. args.owner, KEY_STUB, args.id)
  end
  return read(args.id)
end

-- Settings ---------------------------------------------------------------------------------------------

-- Returns whether BullMQ's own pause is on, when the pause began, when a timed pause ends, and the
-- latest start that is booked under the send rate.
function operations.gates()
  local since, pause_end, booked = unpack(call("HMGET", SETTINGS, "pausedAt", "pausedUntil", "bookedUntil"))
  local is_held = is_paused() or (tonumber(pause_end) or 0) > args.now
  -- BullMQ does not store when its pause began, so the pause counts from when it is first seen
  -- here.
  if is_held and not since then
    since = args.now
    even_if_full()
    call("HSET", SETTINGS, "pausedAt", since)
  elseif since and not is_held then
    call("HDEL", SETTINGS, "pausedAt")
  end
  return { is_paused() and 1 or 0, since, pause_end, booked }
end

-- Moves all waiting jobs into `list`, which is WAIT or PAUSED. The oldest job is last, where claims
-- take from.
local function gather_in(list)
  if call("EXISTS", PAUSED) == 1 then
    while call("RPOPLPUSH", WAIT, PAUSED) do
    end
  end
  local other = list == WAIT and PAUSED or WAIT
  if call("EXISTS", other) == 1 then
    call("RENAME", other, list)
  end
end

-- Pauses the queue as BullMQ 5 does, because both versions resume such a queue without losing jobs.
function operations.pause()
  even_if_full()
  operations.gates()
  gather_in(PAUSED)
  call("HSET", META, "paused", 1)
  call("HSETNX", SETTINGS, "pausedAt", args.now)
  call("DEL", MARKER)
  call("XADD", EVENTS, "*", "event", "paused")
end

function operations.resume()
  call("HDEL", SETTINGS, "pausedUntil", "pausedAt")
  call("HDEL", META, "paused")
  gather_in(WAIT)
  call("ZADD", MARKER, 0, "0")
  call("XADD", EVENTS, "*", "event", "resumed")
end

function operations.extend_pause()
  even_if_full()
  local before = tonumber(operations.gates()[3]) or 0
  call("HSETNX", SETTINGS, "pausedAt", args.now)
  return call("HSET", SETTINGS, "pausedUntil", math.max(before, args.pauseEnd))
end

-- Writes `fields`, a list of names and values, into the settings if the first of those fields still has
-- the number `seen`. An absent field counts as 0. It says whether it wrote them.
function operations.compare_and_set()
  even_if_full()
  if (tonumber(call("HGET", SETTINGS, args.fields[1])) or 0) ~= tonumber(args.seen) then
    return 0
  end
  call("HSET", SETTINGS, unpack(args.fields))
  return 1
end

-- Makes a harmless write, to find out whether the server can confirm writes.
function operations.touch()
  even_if_full()
  return call("HINCRBY", SETTINGS, "touches", 1)
end

function operations.has_room()
  return pcall(need_room) and 1 or 0
end

function operations.beat()
  even_if_full()
  local heartbeats = prefix .. "relaybus:heartbeats"
  for _, worker in ipairs(args.gone) do
    call("HDEL", heartbeats, worker)
  end
  return call("HSET", heartbeats, args.worker, args.heartbeat)
end

-- The id under which a job's log is stored. A job's last audit entries are written just after it
-- has finished, when it may already have moved to a new id. A new job that has taken the former id
-- has no entries until it is first written, so until then the entries go to the moved job.
local function current_id(id)
  return call("HEXISTS", prefix .. id, REVISION) == 0 and call("GET", prefix .. id .. MOVED) or id
end

-- Adds lines to jobs' logs. The line for an enqueue is written before its job is, and only if
-- neither the job nor its log exists, so a duplicate adds none.
function operations.log()
  if args.lines[1] and not args.lines[1].isFirst then
    even_if_full()
  end
  return each(args.lines, function(line)
    local id = line.isFirst and line.id or current_id(line.id)
    local log = prefix .. id .. ":logs"
    local is_wanted = is_job(id)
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
  even_if_full()
  for _, id in ipairs(args.ids) do
    local log = prefix .. current_id(id) .. ":logs"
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
