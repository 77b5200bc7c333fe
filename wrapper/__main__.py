from relay.wrapper.main import main

main()
