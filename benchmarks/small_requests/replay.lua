-- Sends the request templates of a file in rotation, from one wrk thread, and prints a summary as JSON.
-- Arguments: the file, the number of templates to skip, the placeholder, the reporting interval in seconds, and the
-- content encoding.
-- Each template is the line "HEAD_SIZE BODY_SIZE", the head without Content-Length, and the body.

local ffi = require("ffi")
ffi.cdef([[
  typedef struct { long seconds, microseconds; } timeval;
  int gettimeofday(timeval *, void *);
  int compress2(char *, unsigned long *, const char *, unsigned long, int);
  unsigned long crc32(unsigned long, const char *, unsigned int);
]])

local clock = ffi.new("timeval")
local function get_microseconds()
  ffi.C.gettimeofday(clock, nil)
  return tonumber(clock.seconds) * 1e6 + tonumber(clock.microseconds)
end

local function split_template(text, placeholder)
  local parts, start = {}, 1
  while true do
    local first, last = text:find(placeholder, start, true)
    parts[#parts + 1] = text:sub(start, first and first - 1)
    if not first then return parts end
    start = last + 1
  end
end

local function create_compressor()
  local zlib, capacity = ffi.load("libz.so.1"), 2 ^ 20
  local buffer, size = ffi.new("char[?]", capacity), ffi.new("unsigned long[1]")
  return function(body)
    size[0] = capacity
    assert(zlib.compress2(buffer, size, body, #body, 1) == 0, "compress2 failed")
    -- Replace the zlib format's 2-byte header and 4-byte trailer with those of gzip.
    local trailer = ffi.new("uint32_t[2]", zlib.crc32(0, body, #body), #body)
    return "\31\139\8\0\0\0\0\0\0\255" .. ffi.string(buffer + 2, size[0] - 6) .. ffi.string(trailer, 8)
  end
end

local heads, bodies, timestamp = {}, {}, 0
local index, compress, interval_microseconds, start_timestamp
interval_counts = {} -- Global, for `thread:get`.

function init(arguments)
  local path, skip_count, placeholder, interval_seconds, encoding = unpack(arguments)
  local file = assert(io.open(path, "rb"))
  for sizes in file:lines() do
    local head_size, body_size = sizes:match("(%d+) (%d+)")
    heads[#heads + 1] = split_template(file:read(tonumber(head_size)), placeholder)
    bodies[#bodies + 1] = split_template(file:read(tonumber(body_size)), placeholder)
  end
  file:close()
  index = tonumber(skip_count)
  interval_microseconds = interval_seconds * 1e6
  compress = encoding == "gzip" and create_compressor()
end

function request()
  index = index % #heads + 1
  timestamp = math.max(get_microseconds(), timestamp + 1)
  start_timestamp = start_timestamp or timestamp
  local interval = math.floor((timestamp - start_timestamp) / interval_microseconds) + 1
  interval_counts[interval] = (interval_counts[interval] or 0) + 1

  local digits = string.format("%.0f", timestamp)
  local body = table.concat(bodies[index], digits)
  if compress then body = compress(body) end
  return table.concat(heads[index], digits) .. "Content-Length: " .. #body .. "\r\n\r\n" .. body
end

local client_thread
function setup(thread) client_thread = thread end

function done(summary, latency)
  local end_timestamp, errors, counts = get_microseconds(), summary.errors, {}
  for interval, count in pairs(client_thread:get("interval_counts")) do
    counts[#counts + 1] = string.format('"%d": %d', interval - 1, count)
  end
  print(string.format(
    '{"requests": %d, "duration": %.0f, "end": %.0f, "p99": %d, "status_errors": %d, "socket_errors": %d, '
      .. '"interval_counts": {%s}}',
    summary.requests, summary.duration, end_timestamp, latency:percentile(99), errors.status,
    errors.connect + errors.read + errors.write + errors.timeout, table.concat(counts, ", ")
  ))
end
