include test/unit/local.mk
include test/api/local.mk
include test/softnic/local.mk
