pkglib_LTLIBRARIES = util/softnic/libweft-softnic.la
dist_man_MANS += man/weft-softnic.7
util_softnic_libweft_softnic_la_LDFLAGS = $(AM_LDFLAGS) -module -avoid-version -Wl,-Bsymbolic-functions
util_softnic_libweft_softnic_la_LIBADD = -ldl
util_softnic_libweft_softnic_la_SOURCES = \
  util/softnic/address.cpp \
  util/softnic/arena.cpp \
  util/softnic/base.cpp \
  util/softnic/cm.cpp \
  util/softnic/cm_address.cpp \
  util/softnic/cm_calls.cpp \
  util/softnic/cm_connection.cpp \
  util/softnic/context.cpp \
  util/softnic/cq.cpp \
  util/softnic/datagram.cpp \
  util/softnic/device.cpp \
  util/softnic/device_file.cpp \
  util/softnic/fabric.cpp \
  util/softnic/faults.cpp \
  util/softnic/lock.cpp \
  util/softnic/memory.cpp \
  util/softnic/qp.cpp \
  util/softnic/receive.cpp \
  util/softnic/send.cpp \
  util/softnic/settings.cpp \
  util/softnic/transfer.cpp \
  util/softnic/unsupported.cpp \
  util/softnic/visit.cpp \
  util/softnic/address.hpp \
  util/softnic/arena.hpp \
  util/softnic/base.hpp \
  util/softnic/cm.hpp \
  util/softnic/context.hpp \
  util/softnic/cq.hpp \
  util/softnic/datagram.hpp \
  util/softnic/device.hpp \
  util/softnic/entry.hpp \
  util/softnic/event_queue.hpp \
  util/softnic/fabric.hpp \
  util/softnic/faults.hpp \
  util/softnic/layout.hpp \
  util/softnic/lock.hpp \
  util/softnic/message.hpp \
  util/softnic/qp.hpp \
  util/softnic/receive.hpp \
  util/softnic/settings.hpp \
  util/softnic/visit.hpp \
  util/softnic/softnic.h
