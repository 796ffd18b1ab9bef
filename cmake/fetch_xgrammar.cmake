# Fetches XGrammar's source into .deps, unless it is there. It also runs alone, with `cmake -P`.
# pip only downloads the source package, from whichever index it is set up for, and checks its hash.

set(xgrammar_version 0.2.8)
set(xgrammar_sha256 8305646fd2b319d6c3003f51a1665e54cbbe9cba1fb636bc41d0b46434ccbb80)

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH checkout)
set(xgrammar_name xgrammar-${xgrammar_version})
set(fetched_xgrammar ${checkout}/.deps/${xgrammar_name})

function(sapwood_fetch_xgrammar)
  if(EXISTS ${fetched_xgrammar})
    return()
  endif()
  message(NOTICE "Fetching ${xgrammar_name} into .deps")
  find_program(Python_EXECUTABLE python3 HINTS ${checkout}/.venv/bin NO_CACHE)
  set(partial ${checkout}/.deps/partial)
  file(REMOVE_RECURSE ${partial})
  file(WRITE ${partial}/wanted.txt "xgrammar==${xgrammar_version} --hash=sha256:${xgrammar_sha256}")
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m pip download --quiet --disable-pip-version-check --no-deps
            --no-binary xgrammar --requirement ${partial}/wanted.txt --dest ${partial}
    RESULT_VARIABLE failure)
  if(failure)
    message(FATAL_ERROR "pip could not fetch ${xgrammar_name}. Run scripts/setup, or unpack that "
                        "source package and pass -DSAPWOOD_XGRAMMAR=FOLDER")
  endif()
  set(parts LICENSE NOTICE cpp include 3rdparty/picojson 3rdparty/dlpack/include)
  list(TRANSFORM parts PREPEND ${xgrammar_name}/)
  file(ARCHIVE_EXTRACT INPUT ${partial}/${xgrammar_name}.tar.gz DESTINATION ${partial}
       PATTERNS ${parts})
  file(RENAME ${partial}/${xgrammar_name} ${fetched_xgrammar})
  file(REMOVE_RECURSE ${partial})
endfunction()

if(CMAKE_SCRIPT_MODE_FILE)
  sapwood_fetch_xgrammar()
endif()
