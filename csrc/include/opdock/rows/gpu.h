// Runs a row kernel on a GPU: chooses the form that fits its tensors, and gives each team its rows.
#pragma once

#include "gpu_row.h"

namespace opdock {

template <bool kIsAligned, int kKept, class Arguments>
OPDOCK_INLINE void run_items(Grid grid, const Arguments& arguments) {
  constexpr bool kSplits = SplitsRows<Arguments>::value;
  const i64 width = grid.width;
  grid.rows = per_thread(grid.rows), grid.width = per_thread(grid.width);
  const int bits = int(grid.team_bits), teams = 1 << bits < kThreads ? kThreads >> bits : 1;
  // A segment is the columns that a team keeps, or else kSegment.
  const int segment_bits = kKept ? bits + 3 + kKept / 2 : 14;
  static_assert(kPack == 1 << 3 && kSegment == 1 << 14 && kKept != 3, "a thread keeps 0, 1, 2 or 4 packs");
  const i64 segments = kSplits ? ((grid.width - 1) >> segment_bits) + 1 : 1;
  const u32 blocks = block_count();
  OPDOCK_NO_UNROLL for (u32 block = block_index(); i64(block) * teams < grid.parts * segments; block += blocks) {
    const i64 item = i64(block) * teams + (thread_index() >> bits);
    const i64 split_part = segments == 1 ? item : Nest::quotient(item, segments);
    const i64 begin = (item - split_part * segments) << segment_bits, next = begin + (1 << segment_bits);
    const i64 end = kSplits && next < grid.width ? next : grid.width;
    RowCache sums[2] = {};
    OPDOCK_NO_UNROLL for (int left = int(grid.rows_in_part); left > 0; --left) {
      const int thread = afresh(thread_index()), team = 1 << afresh(bits);
      const i64 part = kSplits ? split_part : i64(afresh(block)) * teams + (thread >> bits);
      const i64 row = (part + 1) * grid.rows_in_part - left;
      const bool is_real = row < grid.rows, is_first = left == int(grid.rows_in_part);
      arguments(Row{is_real ? row : 0, afresh(width),
                    part, kSplits ? begin : 0, is_real ? end : 0, is_first,
                    left == 1 || row + 1 == grid.rows, team, thread & (team - 1), kIsAligned, kKept, sums});
    }
  }
}

// AMD's compiler would hold every form's arguments in scalar registers from the kernel's start.
template <class Launch>
OPDOCK_INLINE Launch read_again(const Launch& launch) {
#if defined(__HIP__)
  auto* words = (const __attribute__((address_space(4))) u64*)__builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(words));
  Launch copy = launch;
  __builtin_memcpy(&copy, words, sizeof copy);
  return copy;
#else
  return launch;
#endif
}

template <class Arguments>
OPDOCK_INLINE constexpr int packs_kept(DType dtype) {
  return dtype == DType::f32 ? BudgetOf<Arguments>::value.f32_packs : BudgetOf<Arguments>::value.packs;
}

constexpr DType kAnyType = DType(3);  // stands for the general form

// The dtype of the kernel's tensors, if they are as it describes them and its registers hold a row.
template <class Arguments>
OPDOCK_INLINE DType form_of(const Grid& grid, Arguments arguments) {
  TensorCheck check;
  arguments.describe(check);
  constexpr int kWide = packs_kept<Arguments>(DType::f32), kNarrow = packs_kept<Arguments>(DType::bf16);
  const int kept = check.dtype == DType::f32 ? kWide : kNarrow;
  const bool has_runs = grid.team_bits >= 3, is_split = has_runs && SplitsRows<Arguments>::value;
  const bool fits = !kept || is_split || grid.width <= i64(has_runs ? kept * kPack : kPack) << grid.team_bits;
  return check.passes && fits && grid.width % kPack == 0 ? check.dtype : kAnyType;
}

template <DType kType, class Arguments>
OPDOCK_INLINE void run_if(DType form, const RowsLaunch<Arguments>& launch) {
  if (opaque(form) != kType) return;
  auto [grid, arguments] = read_again(launch);
  if constexpr (kType == kAnyType) {
    run_items<false, 0>(grid, arguments);
  } else {
    static_assert(packs_kept<Arguments>(kType) <= kMostKeptPacks, "a thread keeps 0, 1, 2 or 4 packs");
    TensorFacts facts{kType};
    arguments.describe(facts);
    run_items<true, packs_kept<Arguments>(kType)>(grid, arguments);
  }
#if defined(__HIP__)
  __builtin_amdgcn_endpgm();  // so that nothing is held for the other forms
#endif
}

template <class Arguments>
OPDOCK_INLINE void run_rows(const RowsLaunch<Arguments>& launch) {
  if constexpr (IsDescribed<Arguments>::value) {
    const DType form = form_of(launch.grid, launch.arguments);
    run_if<DType::f32>(form, launch), run_if<DType::bf16>(form, launch), run_if<DType::f16>(form, launch);
    run_if<kAnyType>(form, launch);
  } else {
    run_items<false, 0>(launch.grid, launch.arguments);
  }
}

// The host sizes teams and blocks by this record. Its letters count from 'a'.
template <class Arguments, int kHead>
OPDOCK_INLINE constexpr signature::Text<kHead + 3> budget_text(const char (&head)[kHead]) {
  constexpr Budget budget = BudgetOf<Arguments>::value;
  static_assert(budget.threads == 256 || budget.threads == 512 || budget.threads == 1024,
                "a Budget has 256, 512 or 1024 threads");
  signature::Text<kHead + 3> text{};
  const int tail[] = {'a' + budget.packs, 'a' + budget.f32_packs, 'a' + budget.threads / kThreads, ';'};
  for (int i = 0; i < kHead + 3; ++i) text.chars[i] = i < kHead - 1 ? head[i] : char(tail[i - kHead + 1]);
  return text;
}

}  // namespace opdock

#define OPDOCK_ROWS(name, ...)                                                                                    \
  OPDOCK_SIGNATURE("rows", name, __VA_ARGS__)                                                                     \
  extern "C" {                                                                                                    \
  OPDOCK_KEPT auto opdock_budget_##name = opdock::budget_text<__VA_ARGS__>("opdock.signature:budget:" #name ":"); \
  }                                                                                                               \
  OPDOCK_KERNEL_FITTING((opdock::BudgetOf<__VA_ARGS__>::value.threads),                                           \
                        (opdock::BudgetOf<__VA_ARGS__>::value.blocks))                                            \
  name(const opdock::RowsLaunch<__VA_ARGS__> launch) { opdock::run_rows(launch); }
