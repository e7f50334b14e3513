prov_libweft_la_SOURCES += prov/memory/buffer_pool.cpp prov/memory/buffer_pool.hpp
prov_libweft_la_SOURCES += prov/memory/cache_index.cpp prov/memory/cache_index.hpp
prov_libweft_la_SOURCES += prov/memory/monitor.cpp prov/memory/monitor.hpp
prov_libweft_la_SOURCES += prov/memory/registration_cache.cpp prov/memory/registration_cache.hpp
