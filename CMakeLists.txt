# The one description of the build. setup.py finds torch and the GPU toolkit, and calls this.
cmake_minimum_required(VERSION 3.28)
project(dense_emb LANGUAGES CXX)

set(DENSE_EMB_BACKENDS cpu CACHE STRING "A list of cpu, cuda, hip and sim")
set(DENSE_EMB_TORCH_DIR "" CACHE PATH "The folder of the torch package")
option(DENSE_EMB_WERROR "Treat warnings as errors" OFF)
option(DENSE_EMB_SANITIZE "Build the CPU kernels and the simulator with ASan and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# torch is imported first, so its libraries are already loaded, wherever they lie.
set(CMAKE_SKIP_BUILD_RPATH ON)

include_directories(csrc)
set(host_flags -Wall -Wextra -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
if(DENSE_EMB_WERROR)
  list(APPEND host_flags -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX,HIP>:${host_flags}>")
if(DENSE_EMB_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitize};-O1;-g1;-DDE_SANITIZE>")
  add_link_options("$<$<LINK_LANGUAGE:CXX>:${sanitize}>")
endif()

# For the parts of libdense_emb.so that the Python module calls. exports.map narrows the choice.
function(export_symbols target)
  set_target_properties(${target} PROPERTIES
    CXX_VISIBILITY_PRESET default VISIBILITY_INLINES_HIDDEN ON)
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
endfunction()

# The CPU kernels, which need neither torch nor Python.
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/cpu/*/*.cpp)
list(FILTER cpu_sources EXCLUDE REGEX "_kernels.cpp$")
add_library(cpu_kernels STATIC ${cpu_sources})
export_symbols(cpu_kernels)

function(add_instruction_set name)
  add_library(row_kernels_${name} OBJECT
    csrc/cpu/forward/forward_kernels.cpp csrc/cpu/backward/backward_kernels.cpp)
  target_compile_definitions(row_kernels_${name} PRIVATE DE_INSTRUCTION_SET=${name})
  target_compile_options(row_kernels_${name} PRIVATE -ffp-contract=fast ${ARGN})
  if(NOT DENSE_EMB_SANITIZE)
    # Unrolled and vectorised by hand. -O3 would only take longer to compile.
    target_compile_options(row_kernels_${name} PRIVATE -O2)
  endif()
  target_sources(cpu_kernels PRIVATE $<TARGET_OBJECTS:row_kernels_${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mbmi2)
endif()

if(DENSE_EMB_TORCH_DIR)
  # The operators, which need no Python. The stable ABI needs only torch's headers and one library.
  file(GLOB operator_sources CONFIGURE_DEPENDS csrc/torch/*.cpp)
  add_library(dense_emb SHARED ${operator_sources})
  export_symbols(dense_emb)
  target_include_directories(dense_emb PUBLIC python/dense_emb/include)
  target_include_directories(dense_emb SYSTEM PUBLIC ${DENSE_EMB_TORCH_DIR}/include)
  target_compile_definitions(dense_emb PUBLIC TORCH_TARGET_VERSION=0x020b000000000000)
  target_compile_options(dense_emb PUBLIC -ffile-prefix-map=${DENSE_EMB_TORCH_DIR}=torch)
  # GCC objects to an exported class that holds a tensor, whose type torch hides.
  target_compile_options(dense_emb PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-attributes>)
  target_link_libraries(dense_emb
    PUBLIC ${DENSE_EMB_TORCH_DIR}/lib/libtorch_cpu.so
    PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,cpu_kernels> ${CMAKE_DL_LIBS})
  set(exports ${PROJECT_SOURCE_DIR}/csrc/torch/exports.map)
  target_link_options(dense_emb PRIVATE LINKER:--version-script=${exports} LINKER:-Bsymbolic)
  set_target_properties(dense_emb PROPERTIES LINK_DEPENDS ${exports})

  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB python_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
  pybind11_add_module(_C NO_EXTRAS ${python_sources})
  # Ours first: torch bundles a pybind11 too, which in 2.11 is blank under the stable ABI.
  target_include_directories(_C SYSTEM PRIVATE ${pybind11_INCLUDE_DIR})
  target_compile_definitions(_C PRIVATE
    DE_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
  target_link_libraries(_C PRIVATE dense_emb)
  set_target_properties(_C PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
else()
  add_executable(cpu_check EXCLUDE_FROM_ALL tests/native/cpu_check.cpp)
  target_link_libraries(cpu_check PRIVATE cpu_kernels -pthread)
endif()

# One source, and a library for each GPU back end.
foreach(backend cuda hip sim)
  if(backend IN_LIST DENSE_EMB_BACKENDS)
    if(NOT backend STREQUAL sim)
      string(TOUPPER ${backend} language)
      enable_language(${language})
    endif()
    add_subdirectory(csrc/gpu ${backend})
  endif()
endforeach()
