# The same script twice: util/run/weft-run finds the build tree's libraries, and
# util/run/installed/weft-run the installed ones.
noinst_SCRIPTS = util/run/weft-run
bin_SCRIPTS += util/run/installed/weft-run
dist_man_MANS += man/weft-run.1
EXTRA_DIST += util/run/weft-run.in
CLEANFILES += util/run/weft-run util/run/installed/weft-run

# $(call write_weft_run,PLUG-IN-DIRECTORY,SOFTNIC-DIRECTORY)
sed_text = $(subst |,\|,$(subst &,\&,$(subst \,\\,$(1))))
write_weft_run = $(MKDIR_P) $(@D) && \
  sed -e 's|[@]plugin_directory@|$(call sed_text,$(1))|' \
      -e 's|[@]softnic_directory@|$(call sed_text,$(2))|' \
      -e 's|[@]version@|$(VERSION)|' $< >$@.tmp && chmod +x $@.tmp && mv $@.tmp $@

util/run/weft-run: util/run/weft-run.in Makefile
	$(AM_V_GEN)$(call write_weft_run,$(abs_builddir)/prov/.libs,$(abs_builddir)/util/softnic/.libs)

util/run/installed/weft-run: util/run/weft-run.in Makefile
	$(AM_V_GEN)$(call write_weft_run,$(libdir)/libfabric,$(pkglibdir))
