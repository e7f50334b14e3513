prov_libweft_la_SOURCES += prov/verbs/cm_id.cpp prov/verbs/cm_id.hpp
prov_libweft_la_SOURCES += prov/verbs/event_thread.cpp prov/verbs/event_thread.hpp
prov_libweft_la_SOURCES += prov/verbs/faults.cpp prov/verbs/faults.hpp
prov_libweft_la_SOURCES += prov/verbs/path_events.cpp prov/verbs/path_events.hpp
prov_libweft_la_SOURCES += prov/verbs/port.cpp prov/verbs/port.hpp
prov_libweft_la_SOURCES += prov/verbs/rebind.cpp prov/verbs/rebind.hpp
prov_libweft_la_SOURCES += prov/verbs/resources.cpp prov/verbs/resources.hpp
