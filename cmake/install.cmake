# What `cmake --install` and a wheel hold: the binary, and the licences of all that is inside it.

include(GNUInstallDirs)
install(TARGETS sapwood)
install(FILES LICENSE THIRD_PARTY.md TYPE DOC)

# Installs the first file that a pattern finds as licenses/NAME.txt.
function(sapwood_install_license name)
  file(GLOB found ${ARGN})
  if(found)
    list(GET found 0 path)
    file(REAL_PATH ${path} path)
    install(FILES ${path} DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses RENAME ${name}.txt)
  else()
    install(CODE "message(WARNING \"Found no licence of ${name}; add it before you redistribute\")")
  endif()
endfunction()

# Debian's and Ubuntu's packages, each as NAME=PATTERN.
foreach(library boost=libboost1.*-dev fmt=libfmt-dev giflib=libgif-dev hiredis=libhiredis-dev
                libjpeg-turbo=libjpeg*-turbo*-dev libpng=libpng-dev libwebp=libwebp-dev
                nlohmann-json=nlohmann-json3-dev pcre2=libpcre2-dev utf8proc=libutf8proc-dev
                xxhash=libxxhash-dev yaml-cpp=libyaml-cpp-dev zlib=zlib1g-dev)
  string(REGEX MATCH "(.*)=(.*)" library ${library})
  sapwood_install_license(${CMAKE_MATCH_1} /usr/share/doc/${CMAKE_MATCH_2}/copyright)
endforeach()

sapwood_install_license(xgrammar ${SAPWOOD_XGRAMMAR}/LICENSE)
sapwood_install_license(xgrammar-notice ${SAPWOOD_XGRAMMAR}/NOTICE)

# picojson's is the comment that opens its header.
file(READ ${SAPWOOD_XGRAMMAR}/3rdparty/picojson/picojson.h picojson LIMIT 4096)
string(REGEX REPLACE "\\*/.*" "*/\n" picojson "${picojson}")
file(WRITE ${PROJECT_BINARY_DIR}/picojson.txt "${picojson}")
sapwood_install_license(picojson ${PROJECT_BINARY_DIR}/picojson.txt)

# In a toolkit from NVIDIA's installer, from its apt packages, or from PyPI.
if(SAPWOOD_HAS_CUDA)
  set(toolkit ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT})
  set(from_pypi nvidia_cuda_runtime-*.dist-info/licenses/*)
  sapwood_install_license(cuda ${toolkit}/EULA.txt /usr/share/doc/cuda-cudart-13-*/copyright
                          ${toolkit}/../../${from_pypi} ${toolkit}/*/${from_pypi})
endif()
