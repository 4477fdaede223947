// Declares an op's inputs by name, and registers the op with Paddle. An op is a namespace:
//
//   MOE_INPUTS(x, w, OPTIONAL(bias));
//   Tensors forward(const Inputs<Tensor>& in, const Options& options);
//   Shapes infer_shapes(const Inputs<Shape>& in, const Options& options);
//   DataTypes infer_dtypes(const Inputs<DataType>& in);
//   MOE_OP(name, y);
//
//   MOE_GRAD_INPUTS(x, w, GRAD(y));  // The last is `in.d_y`.
//   Tensors backward(const GradInputs<Tensor>& in, const Options& options);
//   MOE_GRAD_OP(name, x, w);
//
// Exported models store an op's name and the names and order of its inputs and outputs, so none of
// them may change. Paddle's own PD_KERNEL is not used: its compile time doubles with each optional
// input.
//
// A gradient op cannot see that an input is frozen. It cannot have an optional output, nor an
// optional input under Paddle 2.6's `recompute`. So a trainable variant has the options `frozen`
// and `absent`, with a bit for each input, and the caller passes a stand-in of one element for an
// absent input. This file hides the stand-ins: the op sees an absent input as undefined, and
// returns an undefined tensor for a gradient that is not wanted.
#pragma once

#include <cstring>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>

#include "binding/device.h"

namespace paddle_moe {

// The entries of a macro's list, such as "x, OPTIONAL(bias), GRAD(y)".
struct NameList {
  constexpr explicit NameList(std::string_view list) {
    for (size_t start = 0, end = 0; start < list.size(); start = ++end) {
      while (end < list.size() && list[end] != ',') ++end;
      while (list[start] == ' ') ++start;
      entries[size++] = list.substr(start, end - start);
    }
  }

  constexpr bool is_marked(int place, std::string_view mark) const {
    return entries[place].substr(0, mark.size()) == mark;
  }

  // The entry's place, or −1.
  constexpr int find(std::string_view entry) const {
    int place = size - 1;
    while (place >= 0 && entries[place] != entry) --place;
    return place;
  }

  // The names as Paddle's registry holds them.
  std::vector<std::string> for_paddle() const {
    std::vector<std::string> names(entries, entries + size);
    for (int place = 0; place < size; ++place) {
      std::string& name = names[place];
      const size_t start = name.find('(') + 1;
      const std::string bare = name.substr(start, name.size() - start - 1);
      if (is_marked(place, "OPTIONAL(")) name = paddle::Optional(bare);
      if (is_marked(place, "GRAD(")) name = paddle::Grad(bare);
    }
    return names;
  }

  std::string_view entries[31] = {};  // `absent` and `frozen` have a bit for each
  int size = 0;
};

// ops/options.h hides these two in the namespace of each op that has options.
struct IntOptions {};
struct FloatOptions {};

template <class IntMembers, class FloatMembers>
struct OptionsOf : IntMembers, FloatMembers {
  explicit OptionsOf(const std::vector<paddle::any>& attributes)
      : IntMembers(read<IntMembers, int>(attributes.at(0))),
        FloatMembers(read<FloatMembers, float>(attributes.at(1))) {}

 private:
  // A model from an earlier release has a shorter list. The options that it lacks are 0.
  template <class Members, class Number>
  static Members read(const paddle::any& attribute) {
    const auto& list = paddle::any_cast<const std::vector<Number>&>(attribute);
    const size_t count = std::min(list.size(), sizeof(Members) / sizeof(Number));
    Members members{};
    if (count > 0) std::memcpy(&members, list.data(), count * sizeof(Number));
    return members;
  }
};

template <class Options, class = void>
constexpr bool kIsTrainable = false;
template <class Options>
constexpr bool kIsTrainable<Options, std::void_t<decltype(Options::absent)>> = true;

// Makes a struct of inputs from `input_at(place)`. The place is a compile-time constant.
template <class Named, class InputAt, int... kPlace>
Named by_name(InputAt input_at, std::integer_sequence<int, kPlace...>) {
  return {input_at(std::integral_constant<int, kPlace>{})...};
}

template <class Named, class InputAt>
Named by_name(InputAt input_at) {
  return by_name<Named>(input_at, std::make_integer_sequence<int, Named::kNames.size>{});
}

// The tensors of an op or of its gradient op. `Forward` has the op's own inputs.
template <class Named, class Forward, class Options>
Named named_tensors(paddle::CustomOpKernelContext* context, const Options& options) {
  const Tensors& tensors = *context->AllMutableInput();
  return by_name<Named>([&](auto place) -> const Tensor& {
    constexpr int kPlace = decltype(place)::value;
    constexpr int kBit = Forward::kNames.find(Named::kNames.entries[kPlace]);
    const Tensor& tensor = tensors.at(kPlace);
    if constexpr (Named::kNames.is_marked(kPlace, "OPTIONAL(")) {
      return tensor.initialized() ? tensor : kAbsent;
    } else if constexpr (kIsTrainable<Options> && kBit >= 0) {
      return options.absent >> kBit & 1 ? kAbsent : tensor;
    } else {
      return tensor;
    }
  });
}

// Calls a function that infers shapes or dtypes. It may leave out its second parameter, the
// options. For a gradient op it must, because Paddle 3 passes them in another type there.
template <class Named, class Options, class Function, class T>
std::vector<T> infer(Function function, const std::vector<T>& inputs,
                     const std::vector<paddle::any>& attributes) {
  const auto in = by_name<Named>([&](int place) -> const T& { return inputs.at(place); });
  if constexpr (std::is_invocable_v<Function, Named>) {
    return function(in);
  } else {
    return function(in, Options(attributes));
  }
}

// For each input of a trainable variant, whether its gradient is wanted.
template <template <class> class Inputs, class Options>
Inputs<Request> wanted_gradients(const Options& options) {
  const int unwanted = options.absent | options.frozen;
  return by_name<Inputs<Request>>([&](int place) { return Request(!(unwanted >> place & 1)); });
}

// A backward that can write to main_grad takes the wanted gradients as a third parameter.
template <template <class> class Inputs, class Backward, class GradInputs, class Options>
Tensors call_backward(Backward backward, const GradInputs& in, const Options& options) {
  if constexpr (std::is_invocable_v<Backward, GradInputs, Options>) {
    return backward(in, options);
  } else {
    return backward(in, options, wanted_gradients<Inputs>(options));
  }
}

// Paddle's dispatch brings output tensors to fill. A direct call brings undefined ones, which can
// simply take a result that nothing else holds.
inline void set_outputs(paddle::CustomOpKernelContext* context, Tensors results) {
  const std::vector<Tensor*>& outputs = *context->AllMutablePlainOutput();
  for (size_t place = 0; place < results.size(); ++place) {
    Tensor* output = outputs.at(place);
    if (!output->defined() && results[place].impl().use_count() <= 1) {
      *output = std::move(results[place]);
      continue;
    }
    if (!output->defined()) *output = blank_tensor();
    paddle::AssignTensorImpl(results[place], output);
  }
}

// Gives each gradient that was not wanted one element of its input's dtype.
inline void add_stand_ins(const Tensors& inputs, const NameList& input_names, Tensors* gradients,
                          const NameList& gradient_names) {
  std::optional<Device> device;
  for (int place = 0; place < gradient_names.size; ++place) {
    if (gradients->at(place).defined()) continue;
    if (!device) device.emplace("the first input", inputs.front());
    const Tensor& input = inputs.at(input_names.find(gradient_names.entries[place]));
    (*gradients)[place] = device->empty({1}, input.dtype());
  }
}

// `order` is 0 for an op, 1 for its gradient op, and 2 for that one's gradient op. The prefix keeps
// our ops apart from those of other libraries in the same process.
inline paddle::OpMetaInfoBuilder registry_entry(const char* name, size_t order) {
  return paddle::OpMetaInfoBuilder(std::string("static_op_paddle_moe_") + name, order);
}

struct Registration {
  const char* name;
  std::vector<std::string> inputs, outputs;
  paddle::KernelFunc kernel;
  paddle::InferShapeFunc infer_shapes = nullptr;
  paddle::InferDtypeFunc infer_dtypes = nullptr;

  paddle::OpMetaInfoBuilder add(size_t order = 0) {
    paddle::OpMetaInfoBuilder entry = registry_entry(name, order);
    entry.Inputs(std::move(inputs)).Outputs(std::move(outputs)).SetKernelFn(kernel);
    entry.Attrs({"int_options: std::vector<int>", "float_options: std::vector<float>"});
    if (infer_shapes) entry.SetInferShapeFn(infer_shapes).SetInferDtypeFn(infer_dtypes);
    return entry;
  }

  // `outputs` names the inputs that change. Paddle infers their shapes and dtypes itself.
  paddle::OpMetaInfoBuilder add_in_place() {
    std::unordered_map<std::string, std::string> changed;
    for (std::string& output : outputs) {
      changed[output] = "new_" + output;
      output = changed[output];
    }
    return add().SetInplaceMap(std::move(changed));
  }

  // `outputs` names the inputs that get a gradient.
  //
  // Paddle treats a gradient as a constant unless the gradient op has a gradient op of its own, so
  // a second derivative would silently be zero. We register one that raises. It needs no inputs or
  // outputs, because Paddle links it to all that the gradient op has read.
  paddle::OpMetaInfoBuilder add_gradient() {
    for (std::string& output : outputs) output = paddle::Grad(output);
    add(1);
    return registry_entry(name, 2).SetKernelFn([](paddle::CustomOpKernelContext*) {
      refuse("paddle_moe's ops have no second derivatives: detach a gradient that was made with ",
             "create_graph=True before you differentiate what follows from it");
    });
  }
};

}  // namespace paddle_moe

#define OPTIONAL(name) name
#define GRAD(name) d_##name

// T is Tensor, Shape or DataType, or Request for wanted_gradients().
#define MOE_NAMED_INPUTS(Struct, names, ...)                                      \
  template <class T>                                                              \
  struct Struct {                                                                 \
    static constexpr NameList kNames{names};                                      \
    std::conditional_t<std::is_trivially_copyable_v<T>, T, const T&> __VA_ARGS__; \
  }

#define MOE_INPUTS(...)                                \
  using Options = OptionsOf<IntOptions, FloatOptions>; \
  MOE_NAMED_INPUTS(Inputs, #__VA_ARGS__, __VA_ARGS__)

#define MOE_GRAD_INPUTS(...) MOE_NAMED_INPUTS(GradInputs, #__VA_ARGS__, __VA_ARGS__)

// No op has a list of tensors as an input, so the second argument is always empty.
#define MOE_INFERENCE(function, Named, T)                              \
  [](const std::vector<T>& inputs, const std::vector<std::vector<T>>&, \
     const std::vector<paddle::any>& attributes) {                     \
    return infer<Named<T>, Options>(function, inputs, attributes);     \
  }

#define MOE_FORWARD(name, ...)                                                           \
  #name, Inputs<bool>::kNames.for_paddle(), NameList(#__VA_ARGS__).for_paddle(),         \
      [](paddle::CustomOpKernelContext* context) {                                       \
        const Options options(context->Attrs());                                         \
        const auto in = named_tensors<Inputs<Tensor>, Inputs<Tensor>>(context, options); \
        set_outputs(context, forward(in, options));                                      \
      }

#define MOE_BACKWARD(name, ...)                                                              \
  #name, GradInputs<bool>::kNames.for_paddle(), NameList(#__VA_ARGS__).for_paddle(),         \
      [](paddle::CustomOpKernelContext* context) {                                           \
        static constexpr NameList kOutputs{#__VA_ARGS__};                                    \
        const Options options(context->Attrs());                                             \
        const auto in = named_tensors<GradInputs<Tensor>, Inputs<Tensor>>(context, options); \
        Tensors gradients = call_backward<Inputs>(backward, in, options);                    \
        if (kIsTrainable<Options>)                                                           \
          add_stand_ins(*context->AllMutableInput(), in.kNames, &gradients, kOutputs);       \
        set_outputs(context, std::move(gradients));                                          \
      }

// After the op's name come its outputs.
#define MOE_OP(...)                                                                      \
  const auto op =                                                                        \
      Registration{MOE_FORWARD(__VA_ARGS__), MOE_INFERENCE(infer_shapes, Inputs, Shape), \
                   MOE_INFERENCE(infer_dtypes, Inputs, DataType)}                        \
          .add()

// After the op's name come the inputs that it changes. Its forward() returns no tensor.
#define MOE_IN_PLACE_OP(...) const auto op = Registration{MOE_FORWARD(__VA_ARGS__)}.add_in_place()

// After the op's name come the inputs that get a gradient. It must follow MOE_OP.
#define MOE_GRAD_OP(...) const auto grad_op = Registration{MOE_BACKWARD(__VA_ARGS__)}.add_gradient()

// Paddle infers a gradient's shape and dtype only from a tensor that is an input of the gradient
// op. Any other gradient op defines infer_grad_shapes and infer_grad_dtypes, and uses this.
#define MOE_GRAD_OP_WITH_INFERENCE(...)                                                            \
  const auto grad_op =                                                                             \
      Registration{MOE_BACKWARD(__VA_ARGS__), MOE_INFERENCE(infer_grad_shapes, GradInputs, Shape), \
                   MOE_INFERENCE(infer_grad_dtypes, GradInputs, DataType)}                         \
          .add_gradient()
