// Which work is ordered before which. It names nothing of torch's, and so builds quickly.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

namespace opdock_sim {

// A device's index, and the id of one of its streams.
using StreamKey = std::pair<int, int64_t>;
// For each stream, the time of the latest of its work that is known to come first.
using Clock = std::map<StreamKey, uint64_t>;

// Device memory or pinned memory that a piece of work uses.
struct Use {
  const char *begin, *end;
  bool is_write;
  bool is_partial = false;  // only some of those bytes, and it is not known which
};

void start_streams(bool checks_races);

// Waits. Those of the host finish the copies that they wait for, and throw if it had changed one's memory.
Clock work_so_far(StreamKey stream);
void stream_waits(StreamKey stream, const Clock& work);
void host_waits(const Clock& work);
void host_waits_for_device(int device);

// Throws if this races with other work.
void note_use(StreamKey stream, const Use& use, const std::string& name);
// Call it after a copy that the host did not wait for, with the use of its pinned memory.
void note_copy_in_flight(StreamKey stream, const Use& pinned);

// A negative device stands for pinned memory.
void note_allocation(const char* begin, size_t bytes, StreamKey stream);
void note_release(const char* begin);
void note_record_stream(const char* address, StreamKey stream);

}  // namespace opdock_sim
