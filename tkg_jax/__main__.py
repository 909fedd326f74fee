from tkg_jax.cli import main

main()
