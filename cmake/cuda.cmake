# Finds a CUDA compiler, if there is one, and sets SAPWOOD_HAS_CUDA.

set(SAPWOOD_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
# Ampere (whose code Ada also runs), Hopper, and both kinds of Blackwell.
set(SAPWOOD_CUDA_ARCHITECTURES "80-real;90a-real;100-real;120" CACHE STRING "GPUs to compile for")

if(SAPWOOD_CUDA AND NOT CMAKE_CUDA_COMPILER)
  if(DEFINED ENV{CUDACXX})
    set(nvcc $ENV{CUDACXX})
  elseif(EXISTS ${PROJECT_SOURCE_DIR}/.cuda/installed)  # by scripts/setup
    set(nvcc ${PROJECT_SOURCE_DIR}/.cuda/nvidia/cu13/bin/nvcc)
  else()
    find_program(nvcc nvcc PATHS /usr/local/cuda/bin NO_CACHE)
  endif()
  if(nvcc)
    set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "CUDA compiler" FORCE)
  elseif(NOT SAPWOOD_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "SAPWOOD_CUDA is on, but nvcc was not found; set CUDACXX")
  endif()
endif()

if(SAPWOOD_CUDA AND CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES ${SAPWOOD_CUDA_ARCHITECTURES})
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    set(SAPWOOD_HAS_CUDA TRUE)
    # CMake 3.25.1, which Debian 12 has, does not know this flag.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA_STANDARD 20)
    set(CMAKE_CUDA_EXTENSIONS OFF)
  elseif(SAPWOOD_CUDA STREQUAL "AUTO")
    message(WARNING "Building without CUDA: nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 13")
  else()
    message(FATAL_ERROR "The CUDA back end needs nvcc 13, not ${CMAKE_CUDA_COMPILER_VERSION}")
  endif()
endif()
