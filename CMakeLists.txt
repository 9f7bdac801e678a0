cmake_minimum_required(VERSION 3.24)
project(s2fast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
# With GCC this links libgomp.so.1, the library that PyTorch has already loaded: both use one thread pool.
find_package(OpenMP)

nanobind_add_module(_C csrc/bindings.cpp)

# Compiles every kernel for one instruction set. bindings.cpp chooses among them at run time.
function(add_kernels isa)
  add_library(${isa} OBJECT csrc/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE S2_ISA=${isa})
  target_compile_options(${isa} PRIVATE -Wall -Wextra -ffp-contract=off ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${isa} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  target_link_libraries(_C PRIVATE ${isa})
  target_compile_definitions(_C PRIVATE S2_HAS_${isa})
endfunction()

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("int main() { return int(_Float16(0)); }" S2_FLOAT16)
if(S2_FLOAT16)
  add_kernels(portable)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
endif()
