// What both stand-in drivers share. Host memory serves as device memory.
//
//   STAND_IN_DEVICES   architectures, separated by spaces
//   STAND_IN_INTEGRATED  if set, the cards are integrated
//   STAND_IN_USAGE     a file with a line for each card: MiB in use and percent busy, or an error code
//   STAND_IN_NO_UUID   if set, AMD's cards have none
//   STAND_IN_FAULT     FUNCTION=CODE, FUNCTION=crash or FUNCTION=hang
//   STAND_IN_VERSION   the driver's version number
//   STAND_IN_LOG       a file that gets the name of each function called
#pragma once

#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include <launch.h>

// Tensors are the CPU's here, so the emulator cannot check where a kernel reads and writes.
inline opdock_sim::Outcome emulate(void* function, const unsigned (&blocks)[3], const unsigned (&threads)[3],
                                   unsigned shared_bytes, int warp, const void* packed) {
  const opdock_sim::Launch launch{function, packed, 4096, nullptr, {blocks[0], blocks[1], blocks[2]},
                                  {threads[0], threads[1], threads[2]}, shared_bytes, 0, warp, 600, nullptr};
  return opdock_sim_run(&launch, nullptr, 0);
}

struct Card {
  int physical;
  std::string arch;
};

inline std::string setting(const char* name, const char* otherwise = "") {
  return getenv(name) ? getenv(name) : otherwise;
}

inline std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, separator);) words.push_back(word);
  return words;
}

inline std::vector<Card> all_cards() {
  std::vector<Card> cards;
  for (const std::string& arch : split(setting("STAND_IN_DEVICES"), ' '))
    cards.push_back({int(cards.size()), arch});
  return cards;
}

// Card N's UUID is the byte 0xaN, sixteen times. A mask stops at its first unknown entry.
inline std::vector<Card> masked(const std::vector<Card>& cards, const char* variable) {
  if (!getenv(variable)) return cards;
  std::vector<Card> visible;
  for (const std::string& entry : split(getenv(variable), ',')) {
    const size_t before = visible.size();
    for (size_t i = 0; i < cards.size(); ++i) {
      const std::string id = "-a" + std::to_string(cards[i].physical);
      if (entry == std::to_string(i) || entry.find(id) == 3) visible.push_back(cards[i]);
    }
    if (visible.size() == before) break;
  }
  return visible;
}

inline int fault_in(const std::string& function) {
  if (FILE* log = fopen(setting("STAND_IN_LOG").c_str(), "a")) {
    fprintf(log, "%s\n", function.c_str());
    fclose(log);
  }
  const std::vector<std::string> fault = split(setting("STAND_IN_FAULT"), '=');
  if (fault.size() != 2 || fault[0] != function) return 0;
  if (fault[1] == "crash") raise(SIGSEGV);
  while (fault[1] == "hang") pause();
  printf("a stand-in driver prints, as NVIDIA's stubs do\n");
  fflush(stdout);
  return std::stoi(fault[1]);
}

#define ENTER(Result) \
  if (const int code = fault_in(__func__)) return Result(code)

struct Module {
  int device;
  std::string image;
};

struct Function {
  int device;
  void* emulated;
};

inline std::string elf_image(const void* start, int machine) {
  const auto* header = static_cast<const Elf64_Ehdr*>(start);
  if (memcmp(start, ELFMAG, SELFMAG) || header->e_machine != machine) return "";
  return {static_cast<const char*>(start), header->e_shoff + header->e_shnum * header->e_shentsize};
}

// The kernel must be in the real binary. What runs is its source, built for the emulator.
inline Function* find_function(const Module& module, const char* name) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&opdock_sim_run), &self);
  void* emulated = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
  const bool is_in_image = module.image.find(std::string(name) + '\0') != std::string::npos;
  return emulated && is_in_image ? new Function{module.device, emulated} : nullptr;
}

// The tests give device N the stream 0x1000 + N.
inline bool is_stream_of(const void* stream, int device) {
  return reinterpret_cast<size_t>(stream) == 0x1000u + device;
}

extern "C" {
std::atomic<long> stand_in_launches;
}

struct Load {
  unsigned long long total, used;
  int busy;   // below 0 if the card cannot say
  int error;  // that reading it gives
};

inline Load load_of(int physical) {
  std::ifstream file(setting("STAND_IN_USAGE"));
  std::string line;
  for (int i = 0; i <= physical; ++i) std::getline(file, line);
  const std::vector<std::string> words = split(line, ' ');
  if (words.size() == 1) return {0, 0, 0, std::stoi(words[0])};
  const unsigned long long total = (16ull + physical) << 30;
  return words.empty() ? Load{total} : Load{total, std::stoull(words[0]) << 20, std::stoi(words[1])};
}
