prov_libweft_la_SOURCES += prov/direct/limits.hpp
