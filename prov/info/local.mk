prov_libweft_la_SOURCES += prov/info/addressing.cpp prov/info/addressing.hpp
prov_libweft_la_SOURCES += prov/info/attributes.cpp prov/info/attributes.hpp
prov_libweft_la_SOURCES += prov/info/getinfo.cpp prov/info/getinfo.hpp
prov_libweft_la_SOURCES += prov/info/match.cpp prov/info/match.hpp
prov_libweft_la_SOURCES += prov/info/nic.cpp prov/info/nic.hpp
prov_libweft_la_SOURCES += prov/info/offer.cpp prov/info/offer.hpp
