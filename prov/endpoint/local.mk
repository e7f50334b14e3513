prov_libweft_la_SOURCES += prov/endpoint/connection_request.hpp
prov_libweft_la_SOURCES += prov/endpoint/endpoint.hpp
