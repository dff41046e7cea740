// Registers every dense CPU kernel again for the device. A missing bfloat16 kernel is the float32 one, rounded.
// Paddle's own fallback to the CPU will not do: it loses in-place operations on views, and lacks `contiguous`.
#pragma once

#include <set>

#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

#include "host_aliases.h"

namespace sim {

using AnyInputs = std::vector<const phi::TensorBase*>;  // add_n's
using MaybeInput = paddle::optional<DenseTensor>;
using MaybeInputs = paddle::optional<Inputs>;

struct Wrapped {
  phi::Kernel cpu;
  bool widen;
  std::string name;
  bool is_view;
};
auto& wrapped = *new std::deque<Wrapped>;

// Dynamic mode calls a kernel as a plain function, whose signature only the caller knows. So each kernel gets a stub
// that puts its number in the top of the first argument, and `sim_forward` passes on all registers and the stack.
constexpr size_t STUBS = 16384, STUB_BYTES = 32, WORDS = 64, REGISTERS = 6, FLOAT_REGISTERS = 8;
asm(R"(
  .pushsection .text
  .balign 32
sim_stubs:
  .set number, 0
  .rept 16384
    movabs $(number << 48), %r11
    or %r11, %rdi
    jmp sim_forward
    .balign 32
    .set number, number + 1
  .endr
  .popsection
)");

struct Stack {
  Word words[WORDS - REGISTERS];
};

bool is_float(const phi::AttributeArgDef& attribute) {
  return attribute.type_index == phi::AttributeType::FLOAT32 || attribute.type_index == phi::AttributeType::FLOAT64;
}

// What a trace needs of a call.
struct Arguments {
  Inputs inputs;
  Outputs outputs;
  std::vector<bool> switches;

  Arguments(const phi::Kernel& kernel, const Word* registers, const Stack& stack) {
    size_t next = 1;
    auto word = [&] { return next < REGISTERS ? registers[next++] : stack.words[next++ - REGISTERS]; };
    auto add = [&](const auto& list) {
      for (auto* item : list) inputs.push_back(static_cast<const DenseTensor*>(item));
    };
    for (const auto& def : kernel.args_def().input_defs()) {
      const Word w = word();
      if (def.type_index == typeid(DenseTensor)) inputs.push_back(reinterpret_cast<DenseTensor*>(w));
      else if (def.type_index == typeid(Inputs)) add(*reinterpret_cast<Inputs*>(w));
      else if (def.type_index == typeid(AnyInputs)) add(*reinterpret_cast<AnyInputs*>(w));
      else if (def.type_index == typeid(MaybeInput)) inputs.push_back(reinterpret_cast<MaybeInput*>(w)->get_ptr());
      else if (auto& given = *reinterpret_cast<MaybeInputs*>(w)) add(*given);
    }
    for (const auto& def : kernel.args_def().attribute_defs()) {
      const Word w = is_float(def) ? 0 : word();
      if (def.type_index == phi::AttributeType::BOOL) switches.push_back(w & 0xff);
    }
    for (const auto& def : kernel.args_def().output_defs()) {
      const Word w = word();
      if (def.type_index == typeid(DenseTensor*)) outputs.push_back(reinterpret_cast<DenseTensor*>(w));
      else outputs.insert(outputs.end(), reinterpret_cast<Outputs*>(w)->begin(), reinterpret_cast<Outputs*>(w)->end());
    }
  }

  bool is_in_place() const {
    for (auto* output : outputs)
      for (auto* input : inputs)
        if (output && input && output->Holder() && output->Holder() == input->Holder()) return true;
    return false;
  }

  // Indices and constants are really computed, and so is whatever decides its own shape.
  bool must_run() const {
    auto is_float = [](const DenseTensor* x) {
      return x && (x->dtype() == DataType::FLOAT32 || x->dtype() == DataType::BFLOAT16);
    };
    for (auto* output : outputs)
      if (output && common::contain_unknown_dim(output->dims())) return true;
    const bool is_small = std::all_of(outputs.begin(), outputs.end(), [](auto* x) { return !x || x->numel() < 65536; });
    return is_small && std::none_of(inputs.begin(), inputs.end(), is_float);
  }
};

// Notes the call, and returns whether it was skipped.
bool traced(const Wrapped& kernel, const phi::DeviceContext& device, const Arguments& call) {
  const bool is_in_place = call.is_in_place();
  if (is_noting && !kernel.is_view) {
    std::string details = std::string(",\"in_place\":") + (is_in_place ? "true" : "false") + ",\"switches\":[";
    for (size_t i = 0; i < call.switches.size(); ++i) details += (i ? "," : "") + std::to_string(call.switches[i]);
    note(kernel.name, call.inputs, call.outputs, details + "]");
  }
  if (kernel.is_view || call.must_run()) return false;
  ++counters[KERNELS];
  for (DenseTensor* output : call.outputs) {
    if (!output || output->dtype() == DataType::UNDEFINED || (is_in_place && output->Holder())) continue;
    if (kernel.name == "adamw") continue;  // its other results are optional
    Fields::meta(*output).strides = phi::DenseTensorMeta::calc_strides(output->dims());
    char* values = host(device.Alloc(output, output->dtype()));
    const size_t size = output->numel() * phi::SizeOf(output->dtype());
    // Whatever the host reads back is true, or a norm so large that gradients are clipped.
    if (output->numel() <= 64) memset(values, output->dtype() == DataType::BOOL ? 1 : 0x47, size);
  }
  return true;
}

extern "C" __attribute__((visibility("hidden"))) char sim_stubs[];

extern "C" __attribute__((visibility("hidden"), used)) void sim_forward(Word w0, Word w1, Word w2, Word w3, Word w4,
                                                                        Word w5, double f0, double f1, double f2,
                                                                        double f3, double f4, double f5, double f6,
                                                                        double f7, const Stack stack) {
  const Wrapped& kernel = wrapped[w0 >> 48];
  const auto& device = *reinterpret_cast<phi::DeviceContext*>(w0 << 16 >> 16);
  const Word given[REGISTERS] = {w0, w1, w2, w3, w4, w5};
  if (is_skipping && traced(kernel, device, Arguments(kernel.cpu, given, stack))) return;
  Call call(device, kernel.widen);
  struct {
    Word registers[REGISTERS];
    Stack stack;
  } frame{{Word(call.context()), w1, w2, w3, w4, w5}, stack};
  size_t next = 1;
  auto word = [&]() -> Word& {  // the next argument that is not a float
    return next < REGISTERS ? frame.registers[next++] : frame.stack.words[next++ - REGISTERS];
  };
  std::vector<std::shared_ptr<void>> alive;
  // The address of a copy of `value` that lasts until the kernel returns.
  auto keep = [&](auto value) { return Word(alive.emplace_back(std::make_shared<decltype(value)>(value)).get()); };
  auto inputs = [&](auto list) {
    for (auto& item : list) item = call.input(item);
    return list;
  };
  for (const auto& def : kernel.cpu.args_def().input_defs()) {
    Word& w = word();
    if (def.type_index == typeid(DenseTensor)) {
      w = Word(call.input(reinterpret_cast<DenseTensor*>(w)));
    } else if (def.type_index == typeid(Inputs)) {
      w = keep(inputs(*reinterpret_cast<Inputs*>(w)));
    } else if (def.type_index == typeid(AnyInputs)) {
      w = keep(inputs(*reinterpret_cast<AnyInputs*>(w)));
    } else if (def.type_index == typeid(MaybeInput)) {
      if (auto& given = *reinterpret_cast<MaybeInput*>(w)) w = keep(MaybeInput(*call.input(given.get_ptr())));
    } else if (auto& given = *reinterpret_cast<MaybeInputs*>(w)) {  // the last kind that `can_wrap` allows
      w = keep(MaybeInputs(inputs(*given)));
    }
  }
  for (const auto& def : kernel.cpu.args_def().attribute_defs()) {
    if (is_float(def)) continue;
    Word& w = word();
    if (kernel.widen && def.type_index == phi::AttributeType::DATA_TYPE && DataType(int(w)) == DataType::BFLOAT16)
      w = Word(DataType::FLOAT32);
  }
  for (const auto& def : kernel.cpu.args_def().output_defs()) {
    Word& w = word();
    if (def.type_index == typeid(DenseTensor*)) {
      w = Word(call.output(reinterpret_cast<DenseTensor*>(w)));
    } else {
      Outputs list = *reinterpret_cast<Outputs*>(w);
      for (auto& item : list) item = call.output(item);
      w = keep(list);
    }
  }
  const Word* r = frame.registers;
  kernel.cpu.GetVariadicKernelFn<decltype(&sim_forward)>()(r[0], r[1], r[2], r[3], r[4], r[5], f0, f1, f2, f3, f4, f5,
                                                           f6, f7, frame.stack);
  call.finish();
}

// Static programs call a kernel with a list of its arguments.
void forward_listed(const Wrapped& kernel, phi::KernelContext* given) {
  Call call(given->GetDeviceContext<phi::DeviceContext>(), kernel.widen);
  phi::KernelContext listed(call.context());
  const auto& defs = kernel.cpu.args_def();
  for (size_t i = 0; i < given->InputsSize(); ++i)
    listed.EmplaceBackInputWithoutSetRange(call.input(given->MutableInputAt(i)));
  for (size_t i = 0; i < given->OutputsSize(); ++i)
    listed.EmplaceBackOutputWithoutSetRange(call.output(given->MutableOutputAt<DenseTensor>(i)));
  for (size_t i = 0; i < given->AttrsSize(); ++i) listed.EmplaceBackAttr(given->AttrAt(i));
  for (size_t i = 0; i < defs.input_defs().size(); ++i) listed.AssignInputRange(std::pair(given->InputRangeAt(i)), i);
  for (size_t i = 0; i < defs.output_defs().size(); ++i)
    listed.AssignOutputRange(std::pair(given->OutputRangeAt(i)), i);
  kernel.cpu(&listed);
  call.finish();
}

bool can_wrap(const phi::Kernel& kernel) {
  const auto& defs = kernel.args_def();
  const std::set<std::type_index> known{typeid(DenseTensor), typeid(Inputs), typeid(AnyInputs), typeid(MaybeInput),
                                        typeid(MaybeInputs)};
  for (const auto& def : defs.input_defs())
    if (!known.count(def.type_index)) return false;
  for (const auto& def : defs.output_defs())
    if (def.type_index != typeid(DenseTensor*) && def.type_index != typeid(Outputs)) return false;
  const auto& attributes = defs.attribute_defs();
  return kernel.GetKernelRegisteredType() == phi::KernelRegisteredType::FUNCTION &&
         size_t(std::count_if(attributes.begin(), attributes.end(), is_float)) <= FLOAT_REGISTERS &&
         defs.input_defs().size() + attributes.size() + defs.output_defs().size() < WORDS;
}

phi::Kernel wrap(const phi::Kernel& cpu, phi::Backend backend, bool widen, const std::string& name, bool is_view) {
  if (wrapped.size() == STUBS) die("too many kernels");
  char* stub = sim_stubs + STUB_BYTES * wrapped.size();
  const Wrapped* entry = &wrapped.emplace_back(Wrapped{cpu, widen, name, is_view});
  phi::Kernel kernel([entry](phi::KernelContext* given) { forward_listed(*entry, given); }, stub);
  auto& defs = *kernel.mutable_args_def() = cpu.args_def();
  auto move = [&](phi::TensorArgDef& def) {
    if (def.backend == phi::Backend::CPU) def.backend = backend;
    if (widen && def.dtype == DataType::FLOAT32) def.dtype = DataType::BFLOAT16;
  };
  for (auto& def : defs.input_defs()) move(def);
  for (auto& def : defs.output_defs()) move(def);
  kernel.get_kerneltype_forvar_fn_ = cpu.get_kerneltype_forvar_fn_;
  return kernel;
}

// Kernels for strided tensors that write their result, unlike the other ones.
const std::set<std::string> FILLING_GRADIENTS{"slice_grad", "strided_slice_grad", "index_select_grad"};

void add_cpu_kernels() {
  const phi::Backend backend = paddle::experimental::StringToBackend(device_name);
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) {
    if (name.rfind("memcpy", 0) == 0) continue;
    for (const auto& [key, cpu] : phi::KernelKeyMap(kernels)) {
      auto has = [&, &all = kernels, layout = key.layout()](phi::Backend b, DataType type) {
        return all.count({b, layout, type});
      };
      if (key.backend() != phi::Backend::CPU || has(phi::Backend::CUSTOM, key.dtype()) || !can_wrap(cpu)) continue;
      const bool is_strided = key.layout() == phi::DataLayout::STRIDED;
      const bool is_view = (is_strided && !FILLING_GRADIENTS.count(name)) || name == "empty" || name == "empty_like";
      kernels[{backend, key.layout(), key.dtype()}] = wrap(cpu, backend, false, name, is_view);
      if (key.dtype() == DataType::FLOAT32 && !is_strided && !has(phi::Backend::CPU, DataType::BFLOAT16))
        kernels[{backend, key.layout(), DataType::BFLOAT16}] = wrap(cpu, backend, true, name, false);
    }
  }
}

}  // namespace sim
