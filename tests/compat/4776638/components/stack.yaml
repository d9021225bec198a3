config: {}
encryptionsalt: v1:ekzlhcIoh14=:v1:74qatwcRyrXYGv5l:UzIVq7Mb4JH7IzNYi6piOoUSS146tw==
