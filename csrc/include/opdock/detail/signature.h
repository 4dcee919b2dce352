// Writes the member types of a kernel's struct into the binary, as text that opdock.ops._arguments
// finds in the file: "opdock.signature:KIND:ENTRY:LETTERS;". Bundles store it, so it never changes.
// rows/gpu.h adds the kind "budget", which release 0.1 passes over.
#pragma once

#include "../types.h"

#if defined(__HIP__)
#define OPDOCK_KEPT __attribute__((device, used))
#elif defined(__CUDACC__) && !defined(OPDOCK_DEVICE_HEADER)
#define OPDOCK_KEPT __device__ __attribute__((used))
#else
#define OPDOCK_KEPT __attribute__((used, visibility("default")))
#endif

#if defined(__clang__)
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wmissing-braces"
#endif

namespace opdock::signature {

// The letter of a member that is no pointer, or 0 if a launch cannot send it.
template <class T>
struct Value { static constexpr char letter = sizeof(T) == 8 ? 'q' : 0; };

// The letter of a pointer to T.
template <class T>
struct Pointee { static constexpr char letter = 'P'; };
template <class T>
struct Pointee<const T> : Pointee<T> {};

#define OPDOCK_LETTER(Role, T, value) \
  template <>                         \
  struct Role<T> { static constexpr char letter = value; }

OPDOCK_LETTER(Value, double, 'd');
OPDOCK_LETTER(Pointee, float, 'f');
OPDOCK_LETTER(Pointee, double, 'D');
OPDOCK_LETTER(Pointee, bool, 'B');
OPDOCK_LETTER(Pointee, signed char, 'b');
OPDOCK_LETTER(Pointee, short, 'h');
OPDOCK_LETTER(Pointee, unsigned short, 'H');
OPDOCK_LETTER(Pointee, int, 'i');
OPDOCK_LETTER(Pointee, unsigned, 'I');
OPDOCK_LETTER(Pointee, long, sizeof(long) == 8 ? 'l' : 'i');
OPDOCK_LETTER(Pointee, unsigned long, sizeof(long) == 8 ? 'L' : 'I');
OPDOCK_LETTER(Pointee, long long, 'l');
OPDOCK_LETTER(Pointee, unsigned long long, 'L');

// Overloads, since a specialisation would miss a pointer that is __restrict__.
template <class T>
OPDOCK_INLINE constexpr char letter_of(T*) { return Pointee<T>::letter; }
template <class T>
OPDOCK_INLINE constexpr char letter_of(T) { return Value<T>::letter; }

template <int kLength>
struct Text { char chars[kLength]; };

struct Cursor {
  char* next;
  u64 bytes;  // of the members so far
};

// Initialises any member that a launch can send, and writes down its letter.
struct Member {
  Cursor* cursor;
  template <class T, class = char[Value<T>::letter != 0 ? 1 : -1]>
  OPDOCK_INLINE constexpr operator T() const {
    return *cursor->next++ = letter_of(T{}), cursor->bytes += sizeof(T), T{};
  }
};

template <class, class Struct, class... Each>
struct Takes { static constexpr bool value = false; };
template <class Struct, class... Each>
struct Takes<decltype(void(Struct{Each{}...})), Struct, Each...> { static constexpr bool value = true; };

template <class Struct, class... Each>
struct Found {
  static constexpr int count = sizeof...(Each);
  static OPDOCK_INLINE constexpr u64 write(char* letters) {
    Cursor cursor{letters, 0};
    (void)Struct{Each{&cursor}...};  // an array or a struct inside it takes one for each of its own
    return cursor.bytes;
  }
};

// Takes members away until the struct accepts them, since some fill several words.
template <bool kFits, class Struct, class... Each>
struct Fitted : Found<Struct, Each...> {};
template <class Struct, class First, class... Rest>
struct Fitted<false, Struct, First, Rest...> : Fitted<Takes<void, Struct, Rest...>::value, Struct, Rest...> {};

// Starts from one member for each word.
template <class Struct, int kMissing = sizeof(Struct) / 8, class... Each>
struct Members : Members<Struct, kMissing - 1, Each..., Member> {};
template <class Struct, class... Each>
struct Members<Struct, 0, Each...> : Fitted<Takes<void, Struct, Each...>::value, Struct, Each...> {};

template <class Struct>
OPDOCK_INLINE constexpr u64 bytes_sent() {
  char letters[Members<Struct>::count + 1] = {};
  return Members<Struct>::write(letters);
}

// A struct with a constructor that is not constexpr can be sent, but gets no record.
template <class Struct, class = void>
struct Sent {
  static constexpr bool is_recorded = false;
  static constexpr u64 bytes = Members<Struct>::count * 8;
};
template <class Struct>
struct Sent<Struct, decltype(void(Text<1 + bytes_sent<Struct>()>{}))> {
  static constexpr bool is_recorded = true;
  static constexpr u64 bytes = bytes_sent<Struct>();
};

template <class Struct, int kHead>
OPDOCK_INLINE constexpr Text<kHead + Members<Struct>::count> text_of(const char (&head)[kHead]) {
  static_assert(sizeof(Struct) <= 400 * 8, "a launch holds at most 400 arguments");
  static_assert(Sent<Struct>::bytes == sizeof(Struct),
                "each argument must be a pointer, a double or an opdock::i64, or else an opdock::Matrix");
  Text<kHead + Members<Struct>::count> text{};
  if constexpr (Sent<Struct>::is_recorded) {
    for (int i = 0; i < kHead - 1; ++i) text.chars[i] = head[i];
    Members<Struct>::write(text.chars + kHead - 1);
    text.chars[kHead + Members<Struct>::count - 1] = ';';
  }
  return text;
}

// For an entry point whose name is not known. The text before the letters has 25 characters.
template <class Struct>
OPDOCK_KEPT Text<26 + Members<Struct>::count> unnamed = text_of<Struct>("opdock.signature:launch::");

}  // namespace opdock::signature

#if defined(__clang__)
#pragma clang diagnostic pop
#endif

#define OPDOCK_SIGNATURE(kind, name, ...)                                            \
  extern "C" {                                                                       \
  OPDOCK_KEPT auto opdock_signature_##name =                                         \
      opdock::signature::text_of<__VA_ARGS__>("opdock.signature:" kind ":" #name ":"); \
  }
