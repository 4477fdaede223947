// Lets Python call an op's `forward` without Paddle's `_run_custom_op`, which copies the registry
// of all ops on every call. It takes only plain calls: the inputs are dense, contiguous and
// filled, none is changed in place, and no gradient is recorded. Paddle runs the others.
//
// This keeps to Python's stable ABI, so that one library fits every Python version; pybind11 does
// not. Without Python's headers it is left out.
#if __has_include(<Python.h>)
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <exception>
#include <memory>

#include "binding/checks.h"

// Paddle's header for these needs pybind11. Those that a later Paddle may change are weak, so that
// the library still loads.
namespace paddle::pybind {
bool PyCheckTensor(PyObject* object);
Tensor& CastPyArg2Tensor(PyObject* object, Py_ssize_t place);
[[gnu::weak]] PyObject* ToPyObject(const Tensor& tensor, bool none_if_empty);
[[gnu::weak]] void ThrowExceptionToPython(std::exception_ptr error);
}  // namespace paddle::pybind

namespace paddle_moe::direct_call {
namespace {

using Context = paddle::CustomOpKernelContext;
using Registered = paddle::OpMetaInfoHelper;

struct PythonError {};  // Python's error is already set

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

Owned own(PyObject* result) {
  if (!result) throw PythonError{};
  return Owned(result);
}

// Turns a C++ exception into the Python exception that Paddle would raise for it.
template <class Body>
PyObject* with_python_errors(Body body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const abi::__forced_unwind&) {
    throw;  // Python ends a daemon thread in this way at exit.
  } catch (...) {
    paddle::pybind::ThrowExceptionToPython(std::current_exception());
  }
  return nullptr;
}

// At exit Paddle frees its kernels and devices, which a daemon thread's op may still be using. So
// the exit waits for the ops that are running, and later ones keep the GIL.
std::atomic<int> ops_without_gil{0};
bool exiting = false;  // The GIL guards this.

[[gnu::constructor]] void forget_other_threads_after_each_fork() {
  pthread_atfork(nullptr, nullptr, [] { ops_without_gil = 0; });
}

// No destructor takes the GIL back: Python may end the thread there, which would abort the process.
template <class Body>
void without_gil(Body body) {
  if (exiting) return body();
  ++ops_without_gil;
  PyThreadState* const state = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    body();
  } catch (...) {
    error = std::current_exception();
  }
  --ops_without_gil;
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
}

// Whether `sequence` is a list or a tuple, and `accept(place, item)` holds for each item.
template <class Accept>
bool accepts_each(PyObject* sequence, Accept accept) {
  const bool is_list = PyList_CheckExact(sequence);
  if (!is_list && !PyTuple_CheckExact(sequence)) return false;
  const auto item = is_list ? PyList_GetItem : PyTuple_GetItem;
  for (Py_ssize_t place = 0; place < Py_SIZE(sequence); ++place) {
    if (!accept(place, item(sequence, place))) return false;
  }
  return true;
}

bool read_option(PyObject* given, int* option) {
  if (!PyLong_CheckExact(given)) return false;
  int overflow = 0;
  const long value = PyLong_AsLongAndOverflow(given, &overflow);
  *option = static_cast<int>(value);
  return !overflow && *option == value;
}

bool read_option(PyObject* given, float* option) {
  if (!PyFloat_CheckExact(given)) return false;
  *option = static_cast<float>(PyFloat_AsDouble(given));
  return true;
}

template <class Options>
bool add_options(PyObject* given, Context* context) {
  Options options;
  const auto read = [&](size_t place, PyObject* item) {
    if (place == 0) options.resize(Py_SIZE(given));
    return read_option(item, &options[place]);
  };
  if (!accepts_each(given, read)) return false;
  context->EmplaceBackAttr(std::move(options));
  return true;
}

bool is_plain(const Tensor& tensor, bool optional) {
  if (!tensor.defined() || !tensor.is_dense_tensor()) return false;
  // Paddle would take an optional input that holds no memory for None.
  if (!tensor.initialized()) return !optional && tensor.numel() == 0;
  return static_cast<const phi::DenseTensor&>(*tensor.impl()).meta().is_contiguous();
}

class Op {
 public:
  Op(const paddle::OpMetaInfo& info, PyObject* is_grad_enabled)
      : info_(info), is_grad_enabled_(Py_NewRef(is_grad_enabled)) {
    for (const std::string& name : Registered::GetInputs(info)) {
      optional_.push_back(name.find(paddle::kOptionalSuffix) != std::string::npos);
    }
  }

  // The list of the outputs that the op has made, or None if the call is not plain.
  PyObject* call(PyObject* inputs, PyObject* ints, PyObject* floats) const {
    Context context;
    if (!add_inputs(inputs, &context) || !add_options<std::vector<int>>(ints, &context) ||
        !add_options<std::vector<float>>(floats, &context)) {
      return Py_NewRef(Py_None);
    }
    add_outputs(&context);
    without_gil([&] { Registered::GetKernelFn(info_)(&context); });
    std::vector<Tensor>& outputs = *context.AllMutableOutput();
    while (!outputs.back().defined()) outputs.pop_back();
    return to_python(outputs);
  }

 private:
  bool add_inputs(PyObject* inputs, Context* context) const {
    const bool recording = own(PyObject_CallNoArgs(is_grad_enabled_.get())).get() != Py_False;
    context->AllMutableInput()->reserve(optional_.size());
    const auto add = [&](size_t place, PyObject* given) {
      if (place >= optional_.size()) return false;
      if (given == Py_None) {
        context->EmplaceBackInput(Tensor());
        return bool{optional_[place]};
      }
      if (!paddle::pybind::PyCheckTensor(given)) return false;
      if (recording && own(PyObject_GetAttr(given, stop_gradient_.get())).get() != Py_True) {
        return false;
      }
      const Tensor& tensor = paddle::pybind::CastPyArg2Tensor(given, place);
      if (!is_plain(tensor, optional_[place])) return false;
      context->EmplaceBackInput(Tensor(tensor.impl()));  // With no name, a copy allocates nothing.
      return true;
    };
    return accepts_each(inputs, add) && context->AllMutableInput()->size() == optional_.size();
  }

  void add_outputs(Context* context) const {
    const std::vector<std::string>& names = Registered::GetOutputs(info_);
    context->AllMutableOutput()->reserve(names.size());
    for (size_t place = 0; place < names.size(); ++place) {
      context->EmplaceBackOutput(Tensor());
    }
    context->UpdatePlainOutputs(Registered::GetInputs(info_), names, {});
  }

  PyObject* to_python(const std::vector<Tensor>& outputs) const {
    Owned list = own(PyList_New(outputs.size()));
    for (size_t place = 0; place < outputs.size(); ++place) {
      Owned output = own(paddle::pybind::ToPyObject(outputs[place], false));
      // This also makes the autograd record that Paddle expects of every tensor.
      if (PyObject_SetAttr(output.get(), stop_gradient_.get(), Py_True) < 0) throw PythonError{};
      PyList_SetItem(list.get(), place, output.release());
    }
    return list.release();
  }

  const paddle::OpMetaInfo& info_;
  std::vector<bool> optional_;
  Owned is_grad_enabled_;
  Owned stop_gradient_ = own(PyUnicode_InternFromString("stop_gradient"));
};

Op* op_in(PyObject* capsule) { return static_cast<Op*>(PyCapsule_GetPointer(capsule, nullptr)); }

PyObject* call(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 3) {
    return PyErr_Format(PyExc_TypeError, "expected inputs, int options and float options");
  }
  return with_python_errors(
      [&] { return op_in(capsule)->call(arguments[0], arguments[1], arguments[2]); });
}

PyObject* bind(const char* name, PyObject* is_grad_enabled) {
  static PyMethodDef method{"direct_call", reinterpret_cast<PyCFunction>(call), METH_FASTCALL};
  const paddle::OpMetaInfo& info = paddle::OpMetaInfoMap::Instance().GetMap().at(name).front();
  // Paddle tracks what changes in place.
  if (!Registered::GetInplaceMap(info).empty()) return Py_NewRef(Py_None);
  const auto destroy = [](PyObject* capsule) { delete op_in(capsule); };
  const Owned capsule = own(PyCapsule_New(new Op(info, is_grad_enabled), nullptr, destroy));
  return PyCFunction_NewEx(&method, capsule.get(), nullptr);
}

}  // namespace

// The Python function for a registered op, or None if it can have none.
extern "C" [[gnu::visibility("default")]] PyObject* paddle_moe_bind(const char* name,
                                                                    PyObject* is_grad_enabled) {
  if (!paddle::pybind::ToPyObject || !paddle::pybind::ThrowExceptionToPython) {
    return Py_NewRef(Py_None);
  }
  return with_python_errors([&] { return bind(name, is_grad_enabled); });
}

// Python calls this at exit, with the GIL, before Paddle's own handlers.
extern "C" [[gnu::visibility("default")]] void paddle_moe_finish_calls() {
  exiting = true;
  while (ops_without_gil > 0) usleep(1000);
}

}  // namespace paddle_moe::direct_call
#endif
