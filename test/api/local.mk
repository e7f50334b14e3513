include test/api/support/local.mk
