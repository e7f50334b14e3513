prov_libweft_la_SOURCES += prov/endpoint/connection_request.cpp prov/endpoint/connection_request.hpp
prov_libweft_la_SOURCES += prov/endpoint/datagram_endpoint.cpp prov/endpoint/datagram_endpoint.hpp
prov_libweft_la_SOURCES += prov/endpoint/direct_endpoint.cpp prov/endpoint/direct_endpoint.hpp
prov_libweft_la_SOURCES += prov/endpoint/endpoint.cpp prov/endpoint/endpoint.hpp
prov_libweft_la_SOURCES += prov/endpoint/passive_endpoint.cpp prov/endpoint/passive_endpoint.hpp
prov_libweft_la_SOURCES += prov/endpoint/shared_context.cpp prov/endpoint/shared_context.hpp
