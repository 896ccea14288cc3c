from leafwise_services.cli import main

main()
