// Compiled once for each instruction set, with ATTNKERN_ISA as its name and ATTNKERN_LANES as its vector length.
// Everything included here has internal linkage or is always inlined. A function that the objects shared, such as one
// of the standard library's templates, could be linked from the AVX-512 object and then run on a CPU without it.

#include "backward.h"
#include "decode.h"
#include "forward.h"

#define ATTNKERN_QUOTE(name) #name
#define ATTNKERN_NAME(name) ATTNKERN_QUOTE(name)

namespace attnkern {
namespace {

template <typename Pass, typename... Arguments>
size_t scratch_size(const Arguments&... arguments) {
  Arena arena(nullptr);
  Pass pass(arguments..., arena);
  return arena.used();
}

// Calls visit(batch, head, first row, end row) for each panel.
template <typename Visit>
ATTNKERN_INLINE void for_panels(const Problem& p, int64_t first_panel, int64_t end_panel, Visit visit) {
  const int64_t per_head = (p.rows + p.panel_rows - 1) / p.panel_rows;
  for (int64_t panel = first_panel; panel < end_panel; ++panel) {
    const int64_t batch = panel / (p.heads * per_head), place = panel % (p.heads * per_head);
    const int64_t band = p.heads_inside ? p.band : per_head;
    const int64_t before = place / (p.heads * band) * band;  // each head's panels in earlier bands
    const int64_t size = smaller(band, per_head - before), within = place - before * p.heads;
    const int64_t head = within / size, row = (before + within % size) * p.panel_rows;
    visit(batch, head, row, smaller(row + p.panel_rows, p.rows));
  }
}

void forward(const Problem& p, const Reading& reading, const View* outputs, int64_t first_panel, int64_t end_panel,
             void* scratch) {
  Arena arena(scratch);
  Forward pass(p, reading, arena);
  for_panels(p, first_panel, end_panel, [&](auto... panel) { pass.run(outputs, panel...); });
}

void decode(const Problem& p, const Reading& reading, const View& output, const DecodeTask& task, void* group_memory,
            void* scratch) {
  Arena shared(group_memory), arena(scratch);
  const GroupMemory memory(p, shared);
  Decoder pass(p, reading, arena);
  for (int64_t group = task.first_group; group < task.end_group; ++group) pass.run(output, group, task, memory);
}

void backward(const Problem& p, const Gradients& gradients, const Share& share, void* scratch) {
  Arena arena(scratch);
  Backward(p, gradients, arena).run(share);
}

}  // namespace

const Kernels ATTNKERN_ISA = {ATTNKERN_NAME(ATTNKERN_ISA), scratch_size<Forward, Problem, Reading>, forward,
                              scratch_size<Decoder, Problem, Reading>, scratch_size<GroupMemory, Problem>, decode,
                              scratch_size<Backward, Problem, Gradients>, backward};

}  // namespace attnkern
