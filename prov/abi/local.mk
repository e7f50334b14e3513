prov_libweft_fi_la_SOURCES += prov/abi/boundary.hpp
prov_libweft_fi_la_SOURCES += prov/abi/provider.cpp
prov_libweft_fi_la_SOURCES += prov/abi/transfers.hpp
