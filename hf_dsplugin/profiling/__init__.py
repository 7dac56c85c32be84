"""Where does each rank's time go?"""
