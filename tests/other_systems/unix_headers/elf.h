// A cubin is an ELF file on Windows too.
#pragma once

#include <stdint.h>

#define ELFMAG "\177ELF"
constexpr int SELFMAG = 4, EI_ABIVERSION = 8, EM_CUDA = 190;

struct Elf64_Ehdr {
  unsigned char e_ident[16];
  uint16_t e_type, e_machine;
  uint32_t e_version;
  uint64_t e_entry, e_phoff, e_shoff;
  uint32_t e_flags;
  uint16_t e_ehsize, e_phentsize, e_phnum, e_shentsize, e_shnum, e_shstrndx;
};
