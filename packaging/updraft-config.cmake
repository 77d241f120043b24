include("${CMAKE_CURRENT_LIST_DIR}/updraft-targets.cmake")
