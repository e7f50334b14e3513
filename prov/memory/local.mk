prov_libweft_la_SOURCES += prov/memory/buffer_pool.hpp
prov_libweft_la_SOURCES += prov/memory/registration_cache.hpp
