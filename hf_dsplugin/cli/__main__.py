from hf_dsplugin.cli import main

main()
