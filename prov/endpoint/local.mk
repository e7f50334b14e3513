prov_libweft_la_SOURCES += prov/endpoint/connection_request.hpp
prov_libweft_la_SOURCES += prov/endpoint/endpoint.cpp prov/endpoint/endpoint.hpp
prov_libweft_la_SOURCES += prov/endpoint/shared_context.cpp prov/endpoint/shared_context.hpp
