// Checks each of a kernel's loads and stores before it happens.
//
// The kernel is compiled with -fsanitize=thread, which makes it call the __tsan functions below.
// They stand in for that sanitizer's own library, which is never linked.
#include <link.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <initializer_list>

#include "emulator.h"

// The link makes each `extern __shared__` array an alias of this: see _shared_aliases.py.
// It is longer than any launch's part of it, so that an overrun of the longest is named too.
extern "C" {
alignas(16) thread_local char opdock_sim_dynamic_shared[opdock_sim::kMostSharedBytes + 1024];
}

namespace opdock_sim {
namespace {

enum Kind { kRead, kWrite, kAtomic };
const char* const kVerbs[] = {"reads", "writes", "updates"};

struct Access {
  uint64_t time : 53, thread : 11;
};

// For one byte of shared memory.
struct History {
  Access last[3][2];  // two of each kind, since the next access may be by one of those threads
  short rival;        // a thread whose write is not ordered before the latest, or -1
  char rivals_value;
};

// `__shared__` variables are thread_local, so they are all that this library's TLS holds.
Range shared, dynamic;
History* histories;
Range unfinished_reads[kMostThreads], unfinished_write;
Range code[8];  // this library's segments: constants, and `__device__` variables
bool is_writable[8];
int segments;

// The allocations that the kernel was given.
struct Tensor : Range {
  const char* lowest[2];  // that it has read, and written. Atomics count as reads: they do not race with each other.
  uint64_t traffic[2];    // the bytes read and written; complete only if the launch asks for them
};
Tensor* tensors;
size_t tensor_count, tensor_room;

// A place in the kernel's code mostly reaches the tensor that it reached last time.
constexpr int kPlaces = 512;
Range last_hit[2][kPlaces];

// Short turns keep a block's threads in step, so that they share the host's cache lines.
constexpr unsigned kAccessesInATurn = 512;
unsigned accesses;

int note_segments(dl_phdr_info* library, size_t, void*) {
  segments = 0;
  bool is_ours = false;
  for (const auto* each = library->dlpi_phdr; each < library->dlpi_phdr + library->dlpi_phnum; ++each) {
    if (each->p_type == PT_TLS) shared = {static_cast<char*>(library->dlpi_tls_data), each->p_memsz};
    if (each->p_type != PT_LOAD || segments == 8) continue;
    is_writable[segments] = each->p_flags & PF_W;
    code[segments] = {reinterpret_cast<char*>(library->dlpi_addr + each->p_vaddr), each->p_memsz};
    is_ours |= code[segments++].holds(&launch, 1);
  }
  return is_ours;
}

void add_tensor(Range range) {
  if (tensor_count == tensor_room)
    tensors = static_cast<Tensor*>(realloc(tensors, (tensor_room = 2 * tensor_room + 64) * sizeof(Tensor)));
  tensors[tensor_count++] = {range, {}, {}};
}

// Returns the part of the tensor in which another such access need not be recorded again.
Range note_tensor_access(Tensor& tensor, const char* address, size_t bytes, Kind kind, Range last) {
  if (kind == kRead && last.begin == address) bytes = 0;  // a broadcast: the last thread here read it too
  tensor.traffic[0] += kind == kWrite ? 0 : bytes, tensor.traffic[1] += kind == kRead ? 0 : bytes;
  const char*& lowest = tensor.lowest[kind == kWrite];
  if (!lowest || address < lowest) lowest = address;
  if (launch.note_traffic) return {address, 0};
  return {lowest, size_t(tensor.begin + tensor.bytes - lowest)};
}

const void* word_at(const void* words, size_t index) {
  const void* word;
  memcpy(&word, static_cast<const char*>(words) + index * sizeof word, sizeof word);
  return word;
}

// Whether one of the kernel's tensors is a table of pointers that leads there.
bool is_reachable(Range target) {
  for (size_t t = 0; t < tensor_count; ++t)
    for (size_t i = 0; i < tensors[t].bytes / sizeof(void*); ++i)
      if (target.holds(word_at(tensors[t].begin, i), 1)) return true;
  return false;
}

[[noreturn]] void fail_as_stray(const char* address, size_t bytes, Kind kind) {
  const char* verb = kVerbs[kind];
  if (own_stack.holds(address + bytes - 1 - own_stack.bytes, 1)) fail("%s past the end of a local array", verb);
  const Range* nearest = nullptr;
  size_t least = 1 << 20;
  for (const Tensor* each = tensors; each < tensors + tensor_count; ++each) {
    const size_t distance = address < each->begin ? each->begin - address : address + bytes - (each->begin + each->bytes);
    if (distance < least) nearest = each, least = distance;
  }
  if (nearest) fail("%s outside a tensor: %zu bytes at offset %td of one that has %zu", verb, bytes, address - nearest->begin, nearest->bytes);
  fail("%s outside every tensor that it was given on this device: %zu bytes at %p", verb, bytes, address);
}

// A thread whose access of that kind is not ordered before the running thread's, or -1.
int racing_thread(const History& history, Kind kind) {
  for (const Access& other : history.last[kind])
    if (!is_ordered(other.thread, other.time)) return other.thread;
  return -1;
}

void check_race(const History& history, Kind kind, Kind other) {
  if (const int rival = racing_thread(history, other); rival >= 0)
    fail("%s shared memory that thread %s %s, with no barrier between", kVerbs[kind], name_of(rival).text, kVerbs[other]);
}

History& history_of(const char* byte) { return histories[byte - shared.begin]; }

void record(Range range, Kind kind) {
  const Access access{now(), uint64_t(running)};
  for (const char* byte = range.begin; byte < range.begin + range.bytes; ++byte) {
    History& history = history_of(byte);
    for (const Kind other : {kRead, kWrite, kAtomic})
      if (other != kind) check_race(history, kind, other);
    if (kind == kWrite) {
      history.rival = racing_thread(history, kWrite), history.rivals_value = *byte;
      if (history.rival >= 0) unfinished_write = range;
    }
    Access(&last)[2] = history.last[kind];
    last[!is_ordered(last[0].thread, last[0].time)] = access;
  }
}

// Two cases must wait for the thread's next step. Plain writes race only if their values differ, since
// threads often set one flag to one value. A read that begins an atomicCAS loop does not race with atomics.
void check_shared(const char* address, size_t bytes, Kind kind) {
  const ptrdiff_t offset = address - dynamic.begin;
  if (offset < ptrdiff_t(dynamic.bytes) && offset + ptrdiff_t(bytes) > launch.shared_bytes)
    fail("%s outside dynamic shared memory: %zu bytes at offset %td, and the launch has %d", kVerbs[kind], bytes, offset,
         int(launch.shared_bytes));
  finish_read();
  if (kind == kRead) {
    check_race(history_of(address), kRead, kWrite);  // before its garbage causes a less telling fault
    unfinished_reads[running] = {address, bytes};
  } else {
    finish_write();
    record({address, bytes}, kind);
  }
}

// Returns the range of global memory that allows the access.
Range check_global(const char* address, size_t bytes, Kind kind, Range last) {
  for (int i = 0; i < segments; ++i)
    if (code[i].holds(address, bytes) && (kind == kRead || is_writable[i])) return code[i];
  for (size_t i = 0; i < tensor_count; ++i)
    if (tensors[i].holds(address, bytes)) return note_tensor_access(tensors[i], address, bytes, kind, last);
  Range other;
  if (!launch.find_allocation(address, launch.device, &other) || !other.holds(address, bytes) || !is_reachable(other))
    fail_as_stray(address, bytes, kind);
  add_tensor(other);
  return note_tensor_access(tensors[tensor_count - 1], address, bytes, kind, last);
}

__attribute__((noinline)) void check_in_full(const char* address, size_t bytes, Kind kind, size_t alignment, Range& hit) {
  if (!launch.find_allocation) return;
  // In a struct's copy, the read is checked between the write's check and the write. No turn may end there.
  if (accesses + (kind == kWrite) >= kAccessesInATurn) {
    accesses = 0;
    yield();
    accesses = 0;
  }
  if (uintptr_t(address) % alignment) fail("%s %zu bytes at a misaligned address, %p", kVerbs[kind], bytes, address);
  if (shared.holds(address, bytes)) check_shared(address, bytes, kind);
  else if (bytes) hit = check_global(address, bytes, kind, hit);
}

inline __attribute__((always_inline)) void check(const void* address, size_t bytes, Kind kind, size_t alignment = 1) {
  if (own_stack.holds(address, bytes)) return;
  Range& hit = last_hit[kind != kRead][uintptr_t(__builtin_return_address(0)) % kPlaces];
  if (++accesses < kAccessesInATurn && uintptr_t(address) % alignment == 0 && hit.holds(address, bytes)) return;
  check_in_full(static_cast<const char*>(address), bytes, kind, alignment, hit);
}

}  // namespace

void begin_launch() {
  // First, since each host thread gets its TLS on first use.
  dynamic = {opdock_sim_dynamic_shared, sizeof opdock_sim_dynamic_shared};
  dl_iterate_phdr(note_segments, nullptr);
  if (!histories) histories = static_cast<History*>(calloc(shared.bytes, sizeof(History)));
  tensor_count = accesses = 0;
  memset(last_hit, 0, sizeof last_hit);
  memset(unfinished_reads, 0, sizeof unfinished_reads);  // a failed launch leaves some
  unfinished_write = {};
  Range range;
  for (size_t i = 0; launch.find_allocation && i < launch.argument_bytes / sizeof(void*); ++i)
    if (launch.find_allocation(word_at(launch.arguments, i), launch.device, &range)) add_tensor(range);
}

void end_launch() {
  for (size_t i = 0; launch.note_access && i < tensor_count; ++i)
    for (const bool is_write : {false, true})
      if (const char* address = tensors[i].lowest[is_write]) launch.note_access(address, launch.device, is_write);
  for (const Tensor* each = tensors; launch.note_traffic && each < tensors + tensor_count; ++each)
    launch.note_traffic(each->bytes, each->traffic[0], each->traffic[1]);
}

// Shared memory starts as garbage, and never as what the last block left.
void begin_block() {
  char *begin = const_cast<char*>(shared.begin), *rest = const_cast<char*>(dynamic.begin) + dynamic.bytes;
  memset(begin, 0xff, dynamic.begin - begin + launch.shared_bytes);
  memset(rest, 0xff, begin + shared.bytes - rest);
}

void* dynamic_shared() { return opdock_sim_dynamic_shared; }

void finish_read() {
  Range& read = unfinished_reads[running];
  if (read.bytes) record(read, kRead);
  read = {};
}

void discard_pending_read(const void* address) {
  if (unfinished_reads[running].begin == address) unfinished_reads[running] = {};
}

void finish_write() {
  for (size_t i = 0; i < unfinished_write.bytes; ++i) {
    const History& history = history_of(unfinished_write.begin + i);
    if (history.rival >= 0 && history.rivals_value != unfinished_write.begin[i])
      fail("writes shared memory that thread %s writes another value to, with no barrier between", name_of(history.rival).text);
  }
  unfinished_write = {};
}

void load_atomically(const void* address, void* value, size_t bytes) {
  check(address, bytes, kAtomic, bytes);
  memcpy(value, address, bytes);
}

void store_atomically(void* address, const void* value, size_t bytes) { memcpy(address, value, bytes); }

}  // namespace opdock_sim

using namespace opdock_sim;

#define HOOK extern "C" __attribute__((visibility("hidden")))
#define HOOKS_FOR(N)                                                          \
  HOOK void __tsan_read##N(void* address) { check(address, N, kRead, N); }    \
  HOOK void __tsan_write##N(void* address) { check(address, N, kWrite, N); }  \
  HOOK void __tsan_unaligned_read##N(void* address) { check(address, N, kRead); } \
  HOOK void __tsan_unaligned_write##N(void* address) { check(address, N, kWrite); }

HOOKS_FOR(1) HOOKS_FOR(2) HOOKS_FOR(4) HOOKS_FOR(8) HOOKS_FOR(16)
HOOK void __tsan_read_range(void* address, size_t bytes) { check(address, bytes, kRead); }
HOOK void __tsan_write_range(void* address, size_t bytes) { check(address, bytes, kWrite); }
HOOK void __tsan_init() {}
HOOK void __tsan_func_entry(void*) {
  constexpr size_t kReserve = 8 << 10;  // for the emulator's own calls
  if (uintptr_t(own_stack.begin) + kReserve - uintptr_t(__builtin_frame_address(0)) < kSpareStackBytes)
    fail("needs more than the emulator's %zu KiB of stack, for its local arrays and its calls", (own_stack.bytes - kReserve) >> 10);
}
HOOK void __tsan_func_exit() {}

// cuda_language.h sends a kernel's memcpy and memset here too.
HOOK void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  check(from, bytes, kRead);
  check(to, bytes, kWrite);
  return memmove(to, from, bytes);
}
HOOK void* __tsan_memmove(void* to, const void* from, size_t bytes) { return __tsan_memcpy(to, from, bytes); }
HOOK void* __tsan_memset(void* to, int value, size_t bytes) {
  check(to, bytes, kWrite);
  return memset(to, value, bytes);
}

// And the maths functions that write through a pointer.
template <class T>
static void store(T* address, T value) {
  check(address, sizeof value, kWrite, sizeof value);
  *address = value;
}
#define MATHS_FOR(T, f)                                                      \
  HOOK void opdock_sim_sincos##f(T x, T* sine, T* cosine) {                  \
    store(sine, sin##f(x));                                                  \
    store(cosine, cos##f(x));                                                \
  }                                                                          \
  HOOK T opdock_sim_modf##f(T x, T* whole) {                                 \
    T own, result = modf##f(x, &own);                                        \
    return store(whole, own), result;                                        \
  }                                                                          \
  HOOK T opdock_sim_frexp##f(T x, int* exponent) {                           \
    int own = 0;                                                             \
    const T result = frexp##f(x, &own);                                      \
    return store(exponent, own), result;                                     \
  }                                                                          \
  HOOK T opdock_sim_remquo##f(T x, T y, int* quotient) {                     \
    int own = 0;                                                             \
    const T result = remquo##f(x, y, &own);                                  \
    return store(quotient, own), result;                                     \
  }
MATHS_FOR(float, f) MATHS_FOR(double, )

// From -fstack-protector-all. The thread's stack is corrupted, and `fail` never returns to it.
HOOK void __stack_chk_fail() { fail("writes past the end of a local array"); }

// From -fsanitize=alignment,bounds,integer-divide-by-zero.
struct SourceLine {
  const char* file;
  unsigned line, column;
};
struct TypedAccess {
  SourceLine at;
  const struct Type {
    uint16_t kind, size;
    char name[1];
  }* type;
  unsigned char log_alignment;
};
// Compilers split a vector's access into its members', each of which may be aligned.
HOOK void __ubsan_handle_type_mismatch_v1(const TypedAccess* access, void* address) {
  fail("uses a misaligned address, %p, for a %s, which needs a multiple of %d, at %s:%u", address, access->type->name,
       1 << access->log_alignment, access->at.file, access->at.line);
}
HOOK void __ubsan_handle_out_of_bounds(const SourceLine* at) { fail("indexes outside an array, at %s:%u", at->file, at->line); }
HOOK void __ubsan_handle_divrem_overflow(const SourceLine* at) { fail("divides an integer by zero, at %s:%u", at->file, at->line); }
