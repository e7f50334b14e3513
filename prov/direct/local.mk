prov_libweft_la_SOURCES += prov/direct/connection.cpp prov/direct/connection.hpp
prov_libweft_la_SOURCES += prov/direct/limits.hpp
prov_libweft_la_SOURCES += prov/direct/path.cpp prov/direct/path.hpp
prov_libweft_la_SOURCES += prov/direct/pieces.cpp prov/direct/pieces.hpp
prov_libweft_la_SOURCES += prov/direct/private_data.hpp
prov_libweft_la_SOURCES += prov/direct/receive_queue.cpp prov/direct/receive_queue.hpp
prov_libweft_la_SOURCES += prov/direct/ring.hpp
prov_libweft_la_SOURCES += prov/direct/send_queue.cpp prov/direct/send_queue.hpp
