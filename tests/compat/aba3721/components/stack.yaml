config: {}
encryptionsalt: v1:aeqVEi4qRmg=:v1:RhbnhhHYIRxbEhCY:MrBphNkgijzTirrC6HZw0/ZEXp4uPQ==
