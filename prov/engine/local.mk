prov_libweft_la_SOURCES += prov/engine/arithmetic.cpp prov/engine/arithmetic.hpp
prov_libweft_la_SOURCES += prov/engine/handshake.cpp prov/engine/handshake.hpp
prov_libweft_la_SOURCES += prov/engine/limits.hpp
