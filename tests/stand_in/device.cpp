// The native half of the stand-in device: torch's spare device type, with its tensors in host memory.
//
// Operators run the CPU's kernels. What is CUDA's is the bookkeeping: which mixtures of devices are refused, and which
// calls would make the host wait for the card.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <set>
#include <string>

namespace {

using at::Tensor;
using c10::OperatorHandle;
using torch::jit::Stack;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr auto kKey = c10::DispatchKey::PrivateUse1;
const c10::Device kDevice(kType, 0);

void (*report_wait)(const char*) = nullptr;
thread_local bool in_kernel = false;  // cpu_fallback's own copies stand for work on the card

void wait_for_card(const std::string& cause) {
    if (!in_kernel) report_wait(cause.c_str());
}

// Memory

struct Allocator : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        void* data = c10::alloc_cpu(bytes);
        return {data, data, c10::free_cpu, kDevice};
    }
    void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
    return at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(kKey), c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
    return at::detail::empty_strided_generic(sizes, strides, &allocator, c10::DispatchKeySet(kKey),
                                             c10::dtype_or_default(dtype));
}

Tensor as_host_tensor(const Tensor& x) {
    return at::from_blob(x.data_ptr(), x.sizes(), x.strides(), at::dtype(x.scalar_type()));
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
    if (to.numel() == 0) return to;
    if (to.is_cpu()) wait_for_card("a copy to the host");
    if (from.is_cpu() && !non_blocking) wait_for_card("a blocking copy from the host");
    as_host_tensor(to).copy_(as_host_tensor(from));
    return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) { return copy(from, to.resize_(from.sizes()), false); }

// Random numbers

// The CPU's generator under this device's name. The CPU's kernels refuse it, so it is relabelled while they run.
struct Generator : at::CPUGeneratorImpl {
    Generator() { move_to(kDevice); }
    void move_to(c10::Device device) { device_ = device; }
};

// Operators

// These touch only a tensor's shape and storage, so their CPU kernels take the stand-in's tensors as they are.
const std::set<std::string> kMetadataOps = {
    "aten::as_strided", "aten::view",         "aten::_reshape_alias", "aten::unfold",   "aten::resize_",
    "aten::set_",       "aten::view_as_real", "aten::view_as_complex", "aten::is_set_to",
};

void check_tensor(const std::string& op, const c10::Argument& argument, const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const Tensor& x = value.toTensor();
    const bool indexing = op == "aten::index" || op.find("index_put") != std::string::npos;
    if (indexing && argument.name() == "indices") {
        if (x.is_cpu()) wait_for_card("indices from the host");
        else if (x.scalar_type() == at::kBool) wait_for_card("indexing by a mask");
    } else if (x.is_cpu()) {
        const bool written = argument.alias_info() && argument.alias_info()->isWrite();
        TORCH_CHECK(x.dim() == 0 && !written, "Expected all tensors to be on the same device, but ", op, " got its ",
                    argument.name(), " on the CPU");
        if (indexing) wait_for_card("a value from the host");
    }
}

void run_operator(const OperatorHandle& op, Stack* stack) {
    const std::string& name = op.schema().name();
    if (kMetadataOps.count(name)) return op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);

    const auto& arguments = op.schema().arguments();
    std::optional<at::Generator> generator;
    for (size_t i = 0; i < arguments.size(); ++i) {
        const c10::IValue& value = torch::jit::peek(*stack, i, arguments.size());
        if (value.isGenerator()) generator = value.toGenerator();
        check_tensor(name, arguments[i], value);
        if (value.isList()) {
            for (const c10::IValue& element : value.toListRef()) check_tensor(name, arguments[i], element);
        }
    }
    TORCH_CHECK(!generator || generator->device() == kDevice, "Expected a generator on the same device in ", name);
    const bool shaped_by_data = op.hasTag(at::Tag::dynamic_output_shape) && name != "aten::index";
    if (shaped_by_data || op.hasTag(at::Tag::data_dependent_output)) wait_for_card(name);

    struct Running {
        Generator* generator;
        bool outer = std::exchange(in_kernel, true);
        ~Running() {
            in_kernel = outer;
            if (generator) generator->move_to(kDevice);
        }
    } running{generator ? generator->get<Generator>() : nullptr};
    if (generator) running.generator->move_to(c10::kCPU);
    at::native::cpu_fallback(op, stack);
    // cpu_fallback puts results where the first tensor is, which in `1 - x` is a number on the CPU.
    for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); ++result) {
        if (result->isTensor() && result->toTensor().defined()) *result = result->toTensor().to(kDevice);
    }
}

// One device, with one stream on which all work is done at once.
struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<kType> {
    c10::Device getDevice() const override { return kDevice; }
    c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
    c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
    c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
    c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
    void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
    void block(void*, const c10::Stream&) const override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
};

}  // namespace

// `on_wait` is told the cause of each wait.
extern "C" void install(void (*on_wait)(const char*)) {
    report_wait = on_wait;
    c10::SetAllocator(kType, &allocator);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    c10::impl::DeviceGuardImplRegistrar(kType, new DeviceGuard);

    auto& aten = *new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
    aten.impl("empty.memory_format", empty);
    aten.impl("empty_strided", empty_strided);
    aten.impl("_copy_from", copy);
    aten.impl("_copy_from_and_resize", resize_and_copy);

    auto& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
        const OperatorHandle op = *dispatcher.findOp(name);
        const bool served = op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !op.hasKernelForDispatchKey(kKey);
        if (served && name.name.rfind("aten::", 0) == 0) {
            aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_operator>());
        }
    }
}
