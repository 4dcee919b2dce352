// Finds missing waits. Work runs when it is queued, so vector clocks say what a GPU might have reordered.
//
// The host's reads and writes cannot be seen. So a copy to pinned memory holds its data back until
// the host has waited for it, and a copy from there is compared with its source at that moment.
#include "streams.h"

#include <pthread.h>

#include <cstring>
#include <list>
#include <mutex>
#include <set>
#include <stdexcept>

namespace opdock_sim {
namespace {

// Of an allocation's accesses, of copies in flight, and of freed blocks. Forgetting one can only hide a race.
constexpr size_t kMostRemembered = 256;
constexpr char kPoison = char(0xff);  // NaN, or -1

struct Access {
  StreamKey stream;
  uint64_t time;
  Use use;
  std::string name;
  bool was_freed;  // its tensor is gone, and the memory is another's
};

struct Block {
  size_t bytes;
  StreamKey owner;               // the stream that allocated it
  std::set<StreamKey> recorded;  // by record_stream
  std::list<Access> accesses;
};

struct Copy {
  StreamKey stream;
  uint64_t time;
  Use pinned;
  std::string data;
};

// Never destroyed, since tensors can outlive this library's statics.
std::mutex& lock = *new std::mutex;
auto& clocks = *new std::map<StreamKey, Clock>;
Clock& host = *new Clock;  // one for all threads, since nothing here can see how they wait for each other
auto& blocks = *new std::map<const char*, Block>;
auto& freed_too_soon = *new std::list<Block>;
auto& in_flight = *new std::list<Copy>;
std::string& fault = *new std::string;  // found where nothing may throw
uint64_t now;
bool is_checking;

using Held = std::lock_guard<std::mutex>;

bool has_seen(const Clock& clock, StreamKey stream, uint64_t time) {
  const auto found = clock.find(stream);
  return found != clock.end() && found->second >= time;
}

bool comes_before(const Access& access, StreamKey stream) {
  return access.stream == stream || has_seen(host, access.stream, access.time) ||
         has_seen(clocks[stream], access.stream, access.time);
}

void join(Clock& clock, const Clock& other) {
  for (const auto& [stream, time] : other)
    if (!has_seen(clock, stream, time)) clock[stream] = time;
}

bool covers(const Use& outer, const Use& inner) {
  return !outer.is_partial && outer.begin <= inner.begin && inner.end <= outer.end;
}

bool may_overlap(const Use& a, const Use& b) { return a.begin < b.end && b.begin < a.end; }

bool surely_overlap(const Use& a, const Use& b) {
  return a.is_partial || b.is_partial ? covers(a, b) || covers(b, a) : may_overlap(a, b);
}

std::string name_of(StreamKey stream) {
  return (stream.second ? "stream " + std::to_string(stream.second) : "the default stream") + " of sim:" +
         std::to_string(stream.first);
}

Block* block_at(const char* address) {
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return nullptr;
  --after;
  return address < after->first + after->second.bytes ? &after->second : nullptr;
}

void finish(const Copy& copy) {
  char* pinned = const_cast<char*>(copy.pinned.begin);
  const size_t bytes = copy.data.size();
  const bool is_intact = copy.pinned.is_write ? *pinned == kPoison && !std::memcmp(pinned, pinned + 1, bytes - 1)
                                              : !std::memcmp(pinned, copy.data.data(), bytes);
  if (copy.pinned.is_write) std::memcpy(pinned, copy.data.data(), bytes);
  if (!is_intact)
    fault = "a wait is missing: the host changed pinned memory that a non_blocking copy on " + name_of(copy.stream) +
            " may still have been " + (copy.pinned.is_write ? "writing" : "reading") +
            ". Synchronize with that stream, or with an event recorded after the copy, before changing it.";
}

template <class Test>
void finish_copies(const Test& test) {
  in_flight.remove_if([&](const Copy& copy) { return test(copy) && (finish(copy), true); });
}

void throw_fault() {
  if (!fault.empty()) throw std::runtime_error(std::exchange(fault, ""));
}

void finish_awaited_copies() {
  finish_copies([](const Copy& copy) { return has_seen(host, copy.stream, copy.time); });
  throw_fault();
}

std::string describe_race(StreamKey stream, const Use& use, const std::string& name, const Access& rival) {
  return "a wait is missing: " + name + " on " + name_of(stream) + (use.is_write ? " writes" : " reads") +
         " memory that " + rival.name + " on " + name_of(rival.stream) + " may still be " +
         (rival.use.is_write ? "writing" : "reading") +
         (rival.was_freed ? ", for a tensor that has been freed. Call record_stream on that tensor, or keep it until "
                            "its own stream has waited for the other."
                          : ". Make the first stream wait for the second, with wait_stream or wait_event.");
}

// A caching allocator gives a freed block to the next request on the block's own stream, at once.
void inherit_accesses(const char* begin, Block& block) {
  for (auto old = freed_too_soon.begin(); old != freed_too_soon.end(); ++old) {
    if (old->owner != block.owner || old->bytes != block.bytes) continue;
    block.accesses.swap(old->accesses);
    for (Access& each : block.accesses) each.use = {begin, begin + block.bytes, each.use.is_write}, each.was_freed = true;
    freed_too_soon.erase(old);
    return;
  }
}

}  // namespace

void start_streams(bool checks_races) {
  is_checking = checks_races;
  // A fork must not copy the lock while another thread holds it.
  pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
}

Clock work_so_far(StreamKey stream) {
  const Held held(lock);
  Clock& clock = clocks[stream];
  for (auto each = clock.begin(); each != clock.end();)  // or it would grow with every new stream
    each = has_seen(host, each->first, each->second) ? clock.erase(each) : std::next(each);
  clock[stream] = now;
  return clock;
}

void stream_waits(StreamKey stream, const Clock& work) {
  const Held held(lock);
  join(clocks[stream], work);
}

void host_waits(const Clock& work) {
  const Held held(lock);
  join(host, work);
  finish_awaited_copies();
}

void host_waits_for_device(int device) {
  const Held held(lock);
  for (auto each = clocks.lower_bound({device, 0}); each != clocks.end() && each->first.first == device;) {
    join(host, each->second);
    host[each->first] = now;
    each = clocks.erase(each);
  }
  finish_awaited_copies();
}

void note_use(StreamKey stream, const Use& use, const std::string& name) {
  const Held held(lock);
  Block* block = block_at(use.begin);
  if (!block) return;
  for (const Access& other : block->accesses)
    if ((use.is_write || other.use.is_write) && surely_overlap(use, other.use) && !comes_before(other, stream))
      throw std::runtime_error(describe_race(stream, use, name, other));
  if (block->owner.first < 0) {  // this copy comes after those, and must find what they left
    finish_copies([&](const Copy& copy) { return may_overlap(copy.pinned, use); });
    throw_fault();
  }
  // Whatever would race with an access that is dropped races with this one too.
  block->accesses.remove_if([&](const Access& other) {
    const bool is_same = other.use.begin == use.begin && other.use.end == use.end && other.use.is_partial;
    const bool is_replaced = (is_same || covers(use, other.use)) && use.is_write >= other.use.is_write;
    return (is_replaced && comes_before(other, stream)) || has_seen(host, other.stream, other.time);
  });
  if (block->accesses.size() == kMostRemembered) block->accesses.pop_front();
  block->accesses.push_back({stream, ++now, use, name, false});
  clocks.try_emplace(stream);
}

void note_copy_in_flight(StreamKey stream, const Use& pinned) {
  const Held held(lock);
  const Block* block = block_at(pinned.begin);
  if (!block) return;
  if (in_flight.size() == kMostRemembered) finish(in_flight.front()), in_flight.pop_front();
  // Not `now`, which another thread's work may have advanced: the copy's own time is in its access.
  for (auto access = block->accesses.rbegin(); access != block->accesses.rend(); ++access) {
    if (access->stream != stream || access->use.begin != pinned.begin) continue;
    if (has_seen(host, stream, access->time)) return;
    in_flight.push_back({stream, access->time, pinned, std::string(pinned.begin, pinned.end)});
    if (pinned.is_write) std::memset(const_cast<char*>(pinned.begin), kPoison, pinned.end - pinned.begin);
    return;
  }
}

void note_allocation(const char* begin, size_t bytes, StreamKey stream) {
  if (!is_checking) return;  // then no use finds a block
  const Held held(lock);
  Block& block = blocks[begin];
  block.bytes = bytes, block.owner = stream;
  inherit_accesses(begin, block);
}

void note_release(const char* begin) {
  const Held held(lock);
  auto node = blocks.extract(begin);
  if (!node) return;
  Block& block = node.mapped();
  if (block.owner.first < 0) {  // torch keeps pinned memory for the copies that use it
    const Use whole{begin, begin + block.bytes, true};
    return finish_copies([&](const Copy& copy) { return may_overlap(copy.pinned, whole); });
  }
  block.accesses.remove_if(
      [&](const Access& access) { return comes_before(access, block.owner) || block.recorded.count(access.stream); });
  if (block.accesses.empty()) return;
  if (freed_too_soon.size() == kMostRemembered) freed_too_soon.pop_front();
  freed_too_soon.push_back(std::move(block));
}

void note_record_stream(const char* address, StreamKey stream) {
  const Held held(lock);
  if (Block* block = block_at(address)) block->recorded.insert(stream);
}

}  // namespace opdock_sim
