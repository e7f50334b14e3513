noinst_PROGRAMS += examples/msg examples/tagged
examples_msg_SOURCES = examples/msg.c examples/example.h
examples_msg_LDADD = $(FABRIC_LIBS)
examples_tagged_SOURCES = examples/tagged.c examples/example.h
examples_tagged_LDADD = $(FABRIC_LIBS)
