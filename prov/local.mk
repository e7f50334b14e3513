# The provider without its entry point, which the unit tests and weft-info also link.
noinst_LTLIBRARIES += prov/libweft.la
prov_libweft_la_SOURCES =
prov_libweft_la_LIBADD = $(FABRIC_LIBS) $(RDMACM_LIBS) $(VERBS_LIBS)

providerdir = $(libdir)/libfabric
provider_LTLIBRARIES = prov/libweft-fi.la
prov_libweft_fi_la_SOURCES =
prov_libweft_fi_la_LIBADD = prov/libweft.la
# nodelete: libfabric unloads us at exit, when the application may not have closed our threads.
prov_libweft_fi_la_LDFLAGS = $(AM_LDFLAGS) -module -avoid-version -shared \
  -Wl,-z,nodelete -Wl,--version-script=$(srcdir)/prov/abi/exports.map
EXTRA_prov_libweft_fi_la_DEPENDENCIES = prov/abi/exports.map
EXTRA_DIST += prov/abi/exports.map docs/migrating.md
dist_man_MANS += man/fi_weft.7

include prov/base/local.mk
include prov/verbs/local.mk
include prov/memory/local.mk
include prov/object/local.mk
include prov/engine/local.mk
include prov/datagram/local.mk
include prov/direct/local.mk
include prov/endpoint/local.mk
include prov/info/local.mk
include prov/abi/local.mk
