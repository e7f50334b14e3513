prov_libweft_la_SOURCES += prov/datagram/limits.hpp
